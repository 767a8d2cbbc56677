"""The build on machines whose tools are old or unusual, and a backend that is not the program's own."""

import os
import shutil
import subprocess

import pytest

from harness import PROGRAM, ROOT, private_environment, synthesise

# What the make or CI that runs these tests has set.
OUTER = ("MAKEFLAGS", "MAKELEVEL", "CUDA", "CUDA_ARCHS", "CUDA_PTX", "NVCC")


def tool(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


def run(folder, *command):
    environment = {name: value for name, value in os.environ.items() if name not in OUTER}
    environment["PATH"] = f"{folder}:{environment['PATH']}"
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    return result.returncode, result.stdout + result.stderr


def dry_run(folder, *variables):
    return run(folder, "make", "--dry-run", f"BUILD={folder}/build", "VK=0", "HIP=0", *variables)


def test_an_old_nvcc_is_passed_over_unless_it_is_asked_for(tmp_path):
    tool(tmp_path, "nvcc", "echo 'Cuda compilation tools, release 11.8, V11.8.89'")
    status, said = dry_run(tmp_path)
    assert status == 0 and "is CUDA 11.8" in said and "libspillway-cuda" not in said
    status, said = dry_run(tmp_path, "CUDA=1")
    assert status != 0 and "12 or newer" in said


@pytest.mark.parametrize(("release", "codes"), [("12.4", []), ("12.8", [120]), ("13.0", [120, 121])])
def test_new_cards_get_native_code_where_the_toolkit_has_it(tmp_path, release, codes):
    listing = " ".join(f"sm_{code}" for code in [80, 90, *codes])
    tool(tmp_path, "nvcc", f'[ "$1" = --version ] && echo "release {release}, V" || printf "%s\\n" {listing}')
    said = dry_run(tmp_path)[1]
    assert [code for code in (120, 121) if f"code=sm_{code}" in said] == codes
    assert "code=compute_90" in said


def test_a_library_without_a_pc_file_is_linked_by_its_name(tmp_path):
    real = shutil.which("pkg-config")
    tool(tmp_path, "pkg-config", f'case "$*" in *microhttpd*|*onig*) exit 1;; esac; exec {real} "$@"')
    said = dry_run(tmp_path, "CUDA=0")[1]
    assert all(f" -l{name} " in said for name in ("microhttpd", "onig", "curl"))
    assert run(tmp_path, "tools/setup.sh") == (0, "")


def test_vulkan_is_built_by_the_make_whose_set_up_has_installed_it(tmp_path):
    installed = tmp_path / "installed"  # by the time that set-up asks for versions
    answers = f"--modversion*) touch {installed};; *vulkan) exec test -e {installed};;"
    tool(tmp_path, "pkg-config", f'case "$*" in {answers} esac; exec {shutil.which("pkg-config")} "$@"')
    tool(tmp_path, "glslangValidator", "")
    stop = tmp_path / "stop.mk"
    stop.write_text("$(BUILD)/host/flags: stop\nstop:\n\t@echo 'has $(BACKENDS).' && false\n")
    variables = [f"BUILD={tmp_path}/build", "CUDA=0", "HIP=0", "MPI=0"]
    assert "has vulkan." in run(tmp_path, "make", "-j1", "-f", "Makefile", "-f", stop, "chat", *variables)[1]


def test_set_up_names_a_library_that_is_too_old(tmp_path):
    tool(tmp_path, "pkg-config", '[ "$2" = libcurl ] && echo 7.81.0 || echo 99')
    status, said = run(tmp_path, "tools/setup.sh")
    assert status == 1 and "libcurl 7.87.0 or newer" in said and "PKG_CONFIG_PATH" in said


@pytest.mark.parametrize("its_id", ["", 'const char* spillway_build_id() { return "0.1.0-other"; }'])
def test_a_backend_from_another_build_is_refused_and_the_run_goes_on(tmp_path, its_id):
    shutil.copy(PROGRAM, tmp_path / "spillway")
    source = f'extern "C" {{ void spillway_open_backend() {{ __builtin_trap(); }} {its_id} }}'
    compiler = [os.environ.get("CXX", "g++"), "-shared", "-fPIC", "-x", "c++", "-", "-o"]
    subprocess.run([*compiler, tmp_path / "libspillway-cuda.so"], input=source, text=True, check=True)
    command = [tmp_path / "spillway", "run", synthesise("llama", tmp_path), "Hi", "--max-tokens", "1"]
    environment = private_environment(tmp_path)
    result = subprocess.run(
        [*command, "--backends", "cuda"], env=environment, capture_output=True, check=True
    )
    assert b"from another build" in result.stderr
