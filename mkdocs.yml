# `mkdocs build` writes the manual to build/docs, and `mkdocs serve` shows it while you edit.
site_name: jflash
site_description: Flash attention for JAX
site_dir: build/docs
use_directory_urls: false # So that the built pages also work without a server.
watch: [jflash]

# Any warning fails the build: a broken link or anchor, a page that is missing from `nav`, or a
# docstring that disagrees with its signature.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - installation.md
  - Guides:
      - guides/first-steps.md
      - guides/switching.md
      - guides/patch.md
      - guides/packing.md
      - guides/masks.md
      - guides/score-terms.md
      - guides/inspecting.md
      - guides/layers.md
      - guides/decoding.md
      - guides/serving.md
      - guides/latent.md
      - guides/devices.md
      - guides/backends.md
      - guides/transformations.md
      - guides/sparse.md
      - guides/pytorch.md
  - guarantees.md
  - performance.md
  - API reference:
      - Overview: api/index.md
      - api/attention.md
      - api/cache.md
      - api/masks.md
      - api/nn.md
      - api/sparse.md
      - api/compat.md
  - Internals:
      - design.md
      - kernels.md
      - extending.md
      - development.md

theme:
  name: material
  font: false # The pages load nothing from other sites.
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - admonition
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
            filters: ["!^_", "^__call__$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false
            line_length: 88
