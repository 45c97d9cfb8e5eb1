"""Which ptxas the tests use, and the PTX that it may get wrong."""

import collections
import os
import pathlib
import re
import shutil
import subprocess
import sysconfig

FROM_PIP = pathlib.Path(sysconfig.get_path("purelib"), "nvidia/cu13")
_INSTRUCTION = re.compile(r"^\s*(?:@\S+\s+)?([a-z][\w.:]*)\s+(%[^;]*);", re.MULTILINE)


def root():
    return pathlib.Path(os.environ.get("CUDA_ROOT", FROM_PIP))


def use_one_for_all():
    """XLA takes the ptxas of `CUDA_ROOT`, or else pip's. Mosaic GPU takes the first on `PATH`."""
    folders = root() / "bin", os.environ["PATH"], FROM_PIP / "bin"  # The last is for nvdisasm.
    os.environ["PATH"] = os.pathsep.join(map(str, folders))


def _output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def version():
    release = re.search(r"release (\d+)\.(\d+)", _output(shutil.which("ptxas"), "--version"))
    return int(release[1]), int(release[2])


def machine_code(ptx, folder):
    """XLA may have written the PTX for a later assembler, so it gets an earlier version."""
    (source := folder / "code.ptx").write_text(re.sub(r"\.version \S+", ".version 8.3", ptx))
    _output("ptxas", "-arch=sm_90a", source, "-o", folder / "code.cubin")
    return _output("nvdisasm", folder / "code.cubin")


def ptx_of_xla(lowered, folder):
    """Compiles a program, and gives the PTX of all that XLA makes itself."""
    dumps = {"xla_dump_to": str(folder), "xla_dump_emitter_re": "llvm.*|ptx"}
    # With dumps on, trying out the fusions' other emitters can take minutes.
    dumps |= {"xla_gpu_autotune_level": 0, "xla_gpu_experimental_enable_fusion_autotuner": False}
    lowered.compile(dumps | {"xla_backend_optimization_level": 3})  # The suite's flags lower it.
    found = [x.read_text() for x in sorted(folder.glob("*.ptx"))]
    assert found, "XLA dumped no PTX"
    return found


def endangered_negations(ptx):
    """The registers r in max(max(a, r), c) or min(min(a, r), c) that hold a negation."""
    return [x for function in re.split(r"\.entry|\.func", ptx) for x in _endangered(function)]


def _endangered(function):
    writers = collections.defaultdict(list)
    for name, operands in _INSTRUCTION.findall(function):
        result, *inputs = (x.strip() for x in operands.split(","))
        writers[result].append((name, inputs))

    def sources(register, seen=()):
        for name, inputs in writers.get(register, []):
            if not re.fullmatch(r"mov\.\w+|cvt\.[su]\d+\.[su]\d+", name):
                yield name, inputs
            elif inputs[0] not in seen:
                yield from sources(inputs[0], (*seen, register))

    def negates(name, inputs):
        is_from_zero = name.startswith("sub.s") and inputs[0] == "0"
        return name.startswith("neg.s") or is_from_zero or (name[:6] == "mul.lo" and "-1" in inputs)

    return [
        register
        for each in writers.values()
        for outer, operands in each
        if re.match(r"(min|max)\.s", outer)
        for operand in operands
        for inner, inputs in sources(operand)
        if inner[:5] == outer[:5]
        for register in inputs
        if any(negates(*source) for source in sources(register))
    ]
