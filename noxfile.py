"""The project's checks. All but `lowest` share the environment .venv, which install.py creates."""

import os
import runpy
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["tests", "lint", "types"]

SETUP = runpy.run_path(str(Path(__file__).with_name("install.py")))
install_packages, install_hostlight = SETUP["install_packages"], SETUP["install_hostlight"]
# One process per core, each with whole files, which share their fixtures.
_PARALLEL = "--numprocesses=logical", "--maxprocesses=8", "--dist=loadfile"
_NATIVE_TESTS = "tests/kernels", "tests/io/reading/test_header.py", "tests/fitting/test_solver.py"


def run_program(session, program, *arguments, **variables):
    """Run one of .venv's programs."""
    session.run(SETUP["BIN"] / program, *arguments, env=SETUP["build_environment"]() | variables)


@nox.session(name="tests")
def run_tests(session):
    """Run the tests, on the GPU too if there is one."""
    install_hostlight("test")
    run_program(session, "pytest", *_PARALLEL, *session.posargs, OMP_NUM_THREADS="1")


@nox.session(name="lowest", venv_backend="venv", reuse_venv=True)
def run_tests_at_lowest_versions(session):
    """Run the tests in a separate environment, with each requirement at its lowest version."""
    metadata = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))
    project = metadata["project"]
    extras = project["optional-dependencies"]
    names = extras["all"][0].removeprefix("hostlight[").removesuffix("]").split(",")
    requirements = project["dependencies"] + [
        requirement for name in (*names, "test") for requirement in extras[name]
    ]
    pins = [line.split(",")[0].replace(">=", "==") for line in requirements if ">=" in line]
    session.install(
        *pins, *metadata["build-system"]["requires"], "--editable", ".", env={"HOSTLIGHT_CUDA": "0"}
    )
    session.run("pytest", *_PARALLEL, *session.posargs, env={"OMP_NUM_THREADS": "1"})


@nox.session(name="lint")
def check_style(session):
    """Check the style of all Python code."""
    install_packages("ruff~=0.17.8")
    run_program(session, "ruff", "check")
    run_program(session, "ruff", "format", "--check")


@nox.session(name="types")
def check_types(session):
    """Check the package's types."""
    install_hostlight("test")
    install_packages("mypy~=2.5.0")
    run_program(session, "mypy")


@nox.session(name="cuda")
def compile_cuda(session):
    """Compile every CUDA file, with warnings as errors. It needs nvcc, but no GPU."""
    flags = ["-std=c++17", "-arch=sm_90", "--Werror=all-warnings", "-Icsrc", "--compile"]
    with tempfile.TemporaryDirectory() as directory:
        for source in sorted(Path("csrc").rglob("*.cu")):
            session.run(
                os.environ.get("CUDACXX", "nvcc"), *flags, source, "-o", f"{directory}/out.o"
            )


@nox.session(name="gpu")
def run_gpu_checks(session):
    """Build for this machine's GPU, then run the CUDA tests, compute-sanitizer and the benchmarks.

    It installs nothing: it uses the Python that runs nox, so it also works without a network.
    """
    environment = {"PYTHONPATH": os.pathsep.join(["python", os.environ.get("PYTHONPATH", "")])}
    build_options = {"HOSTLIGHT_CUDA": "1", "CUDAARCHS": "native"}
    session.run(sys.executable, "setup.py", "-q", "build_ext", "--inplace", env=build_options)
    pytest = sys.executable, "-m", "pytest", "-q", "--tb=short"
    session.run(*pytest, "-k", "cuda", env=environment)
    for tool in ("memcheck", "racecheck"):
        session.run(
            *("compute-sanitizer", "--tool", tool, "--error-exitcode", "1"),
            # Only this project's kernels. Torch's caching allocator would hide overruns.
            *("--kernel-name", "kns=hostlight", *pytest, "tests/kernels"),
            *("-k", "cuda and not stream and not opcheck"),
            env=environment | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        )
    session.run(*pytest, "--benchmark", "bench", "-k", "cuda", env=environment)


def build_variant(session, name, **variables):
    """Build a CPU-only package in build/NAME, and return the directory to put on PYTHONPATH."""
    install_hostlight("test")
    package = f"build/{name}/lib"
    options = f"--build-base=build/{name}", f"--build-lib={package}"
    command = "python", "setup.py", "--quiet", "build", *options
    run_program(session, *command, HOSTLIGHT_CUDA="0", **variables)
    return str(Path(package).resolve())


@nox.session(name="clang")
def run_tests_with_clang(session):
    """Test the native code as Clang builds it."""
    package = build_variant(session, "clang", CXX="clang++")
    run_program(session, "pytest", *_NATIVE_TESTS, *session.posargs, PYTHONPATH=package)


@nox.session(name="sanitizers")
def run_sanitizers(session):
    """Test the CPU kernels under GCC's address and undefined-behaviour sanitizers."""
    flags = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -g1"
    package = build_variant(session, "sanitized", CXX="g++", CXXFLAGS=flags)
    # Python is not built with them, so their runtime is loaded first, with the one that throws.
    libraries = (
        session.run("g++", f"-print-file-name={name}", silent=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    run_program(
        session,
        *("pytest", *_NATIVE_TESTS),
        *("--capture=sys", "-k", "not cuda and not opcheck"),
        *session.posargs,
        PYTHONPATH=package,
        LD_PRELOAD=" ".join(libraries),
        ASAN_OPTIONS="detect_leaks=0",  # Python and torch do not free everything at exit.
    )


@nox.session(name="docs")
def build_docs(session):
    """Build the manual in docs/_build, with warnings as errors."""
    install_hostlight("all", "docs")
    run_program(
        session, "sphinx-build", "-W", "--keep-going", "docs", "docs/_build", *session.posargs
    )


@nox.session(name="bench")
def run_benchmarks(session):
    """Run the benchmarks, which write docs/performance.md."""
    install_hostlight("bench")
    run_program(session, "pytest", "--benchmark", *(session.posargs or ["bench"]))


@nox.session(name="package")
def build_package(session):
    """Build the sdist and from it a wheel, in dist/, and run the wheel's demo."""
    install_hostlight()
    install_packages("build")
    shutil.rmtree("dist", ignore_errors=True)
    run_program(session, "python", "-m", "build")
    (wheel,) = Path("dist").resolve().glob("*.whl")
    with tempfile.TemporaryDirectory() as directory, session.chdir(directory):
        install_packages("--no-deps", "--target", directory, str(wheel))
        run_program(session, "python", "-m", "hostlight", "demo")
