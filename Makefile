# A front for CMake and scripts/. Every target but `gpu` first installs what it needs, and says so.
PREFIX ?= /usr/local
FUZZ_SECONDS ?= 300
KILLS ?= 1000
MACHINE ?= x86_64

.PHONY: build develop demo test test-slow test-arm lint sanitize fuzz soak bench gpu gpu-wheels install wheel clean
.NOTPARALLEL:

build: # The libraries and the command, in build/
	@scripts/build.sh waypost_shared waypost_static waypost_command

develop: # Everything, with the Python extension and the tests' packages in .venv
	@scripts/build.sh --python

demo: # Train, kill, resume and compare; TEXT=FILE trains on your own text
	@scripts/build.sh charlm waypost_command
	@scripts/demo.sh $(TEXT)

test: develop
	@scripts/test.sh quick

test-slow: develop # Other frameworks, servers, huge tensors and packaging
	@scripts/test.sh slow

test-arm: # The C tests, or only TESTS, built for aarch64 and run under qemu
	@scripts/arm.sh $(TESTS)

lint: develop
	@scripts/lint.sh

sanitize: # The C tests under ASan with UBSan, and under TSan
	@scripts/sanitize.sh address,undefined
	@scripts/sanitize.sh thread

fuzz: develop
	@scripts/setup.sh fuzz
	@fuzz/run.sh $(FUZZ_SECONDS)

soak:
	@scripts/build.sh test_soak
	@WAYPOST_SOAK_KILLS=$(KILLS) build/tests/c/test_soak

bench: develop
	@scripts/setup.sh slow
	build/bench/bench_engine
	build/bench/bench_parts
	PYTHONPATH=python .venv/bin/python bench/run.py

gpu-wheels: # What `make gpu` needs, in dist/gpu
	@scripts/gpu.sh pack

gpu: # The GPU tests and benchmark, from those wheels. It needs only Python and torch.
	@scripts/gpu.sh

install: build
	@scripts/install.sh "$(PREFIX)"

wheel: # A self-contained wheel for MACHINE and a source package, in dist/
	@scripts/wheel.sh dist $(MACHINE)

clean:
	rm -rf build build-* dist python/waypost/*.so
