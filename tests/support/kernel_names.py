"""Which of jflash's kernels a program holds once it is compiled for a GPU."""

import codecs
import re
import zlib

#: These serve the backward kernel.
HELPERS = "delta", "finish", "reduction"


def name_of(call):
    if "triton_kernel" in call:  # Its name is in the compressed kernel.
        escaped = re.search(r'backend_config="(.*)"', call)[1]
        call = zlib.decompress(codecs.escape_decode(escaped)[0]).decode("latin-1")
    return re.search(r"jflash_(?!fingerprint)([a-z]+)", call)[1]


def kernels_in(compiled):
    calls = re.findall(r'custom_call_target="(?:mosaic_gpu|triton_kernel).*', compiled.as_text())
    return sorted(name for name in map(name_of, calls) if name not in HELPERS)
