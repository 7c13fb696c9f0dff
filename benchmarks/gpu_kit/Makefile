# `make -j` builds every row, with no GPU. `make -j check` also checks, tunes and times them.
NVCC ?= nvcc
PYTHON ?= python3
include kit.mk
CANDIDATES := $(patsubst %.cu,%.cubin,$(wildcard $(addsuffix /candidates*.cu,$(ROWS))))

.PHONY: all check
.SECONDARY:
all: $(addsuffix /tools.so,$(ROWS)) $(CANDIDATES)

check: all
	set -e; for row in $(ROWS); do echo $$row; $(MAKE) -s -C $$row check; done
	$(PYTHON) measure.py

%/weights.bin: %/hollow.bin.xz
	$(PYTHON) seeded.py $*

%/tools.so: %/weights.bin tools.cc
	$(MAKE) -C $* NVCC="$(NVCC)"
	cd $* && $(NVCC) -std=c++17 -O2 -cudart none -shared -Xcompiler -fPIC -I. ../tools.cc -ldl -o tools.so

%.cubin: %.cu
	$(NVCC) $(OPTIONS) -I. -cubin $< -o $@
