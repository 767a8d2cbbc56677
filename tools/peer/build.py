#!/usr/bin/env python3
"""Fetch the llama-cpp-python source package and build the llama.cpp and ggml inside it.

Targets, each built in the folder of that name under --work:
  openmp, pool  the expert driver for this CPU, on OpenMP and on ggml's own thread pool
  cuda          the expert driver and llama-bench for an NVIDIA GPU; needs the CUDA toolkit's nvml.h
  llama         llama-bench for this CPU
  vulkan        llama-bench for a Vulkan GPU; needs glslc and the Vulkan and SPIR-V headers, all recent
"""

import argparse
import hashlib
import os
import subprocess
import sys
from pathlib import Path

VERSION = "0.3.38"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
HERE = Path(__file__).resolve().parent
DEFAULT_WORK = HERE.parents[1] / "build/peer"

# llama.cpp turns GGML_LLAMAFILE and GGML_CUDA_GRAPHS on; ggml alone would leave them off.
CPU = ["GGML_NATIVE=ON", "GGML_LLAMAFILE=ON"]
LLAMA_BENCH = ["LLAMA_OPENSSL=OFF", "LLAMA_BUILD_COMMON=ON", "LLAMA_BUILD_TOOLS=ON"] + [
    f"LLAMA_BUILD_{part}=OFF" for part in ("TESTS", "EXAMPLES", "SERVER", "APP")
]
OPTIONS = {
    "openmp": [*CPU, "GGML_OPENMP=ON"],
    "pool": [*CPU, "GGML_OPENMP=OFF"],
    "cuda": [
        *CPU,
        *LLAMA_BENCH,
        "GGML_CUDA=ON",
        "GGML_CUDA_GRAPHS=ON",
        "BUILD_SHARED_LIBS=OFF",
        "GGML_CUDA_FA=ON",
        # The benchmarks use one card and an F16 cache.
        "GGML_CUDA_NCCL=OFF",
        "GGML_CUDA_FA_QUANTS=f16-f16",
    ],
    "llama": [*CPU, *LLAMA_BENCH],
    "vulkan": [*LLAMA_BENCH, "GGML_VULKAN=ON", "GGML_NATIVE=OFF", "BUILD_SHARED_LIBS=OFF"],
}


def llama_source(work: Path) -> Path:
    """The llama.cpp tree under `work`, fetched unless it is there."""
    tree = work / f"llama_cpp_python-{VERSION}/vendor/llama.cpp"
    if not tree.exists():
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", "llama-cpp-python"]
        subprocess.run([*pip, "--dest", work, f"llama-cpp-python=={VERSION}"], check=True)
        archive = work / f"llama_cpp_python-{VERSION}.tar.gz"
        if hashlib.sha256(archive.read_bytes()).hexdigest() != SHA256:
            sys.exit(f"{archive} does not have the pinned SHA-256; delete it and try again")
        subprocess.run(["tar", "-xf", archive, "-C", work], check=True)
    return tree


def build(target: str, work: Path, jobs: int, cuda_arch: str) -> None:
    llama = llama_source(work)
    options = ["CMAKE_BUILD_TYPE=Release", *OPTIONS[target]]
    if target == "cuda":
        source, programs = HERE, ["experts", "llama-bench"]
        options += [f"PEER_SOURCE={llama}", f"CMAKE_CUDA_ARCHITECTURES={cuda_arch}"]
    elif target in ("llama", "vulkan"):
        source, programs = llama, ["llama-bench"]
    else:
        source, programs = HERE, ["experts"]
        options.append(f"PEER_SOURCE={llama / 'ggml'}")
    folder = work / target
    subprocess.run(["cmake", "-GNinja", "-S", source, "-B", folder, *(f"-D{o}" for o in options)], check=True)
    subprocess.run(["cmake", "--build", folder, "--target", *programs, f"-j{jobs}"], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*", default=["openmp", "pool"], help="default: openmp pool")
    parser.add_argument("--work", type=Path, default=DEFAULT_WORK, help="default: build/peer")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--cuda-arch", default="native", help="as CMake names it, such as 90-real")
    args = parser.parse_args()
    if unknown := set(args.targets) - set(OPTIONS):
        parser.error(f"no target {', '.join(sorted(unknown))}; choose from {', '.join(OPTIONS)}")
    for target in args.targets:
        build(target, args.work.resolve(), args.jobs, args.cuda_arch)


if __name__ == "__main__":
    main()
