# PKG_CONFIG_PATH=PREFIX/lib/pkgconfig make
CUDA_HOME ?= /usr/local/cuda
CFLAGS ?= -std=c99 -O2 -Wall

# The example's own use of CUDA: it allocates and copies.
CUDA_CFLAGS = -isystem $(CUDA_HOME)/include
CUDA_LIBS = -L$(CUDA_HOME)/lib64 -L$(CUDA_HOME)/lib -lcudart_static -ldl -lrt -lpthread -lm

all: example example_static moe int4

example: main.c common.h
moe: moe.c common.h
int4: int4.c common.h
example moe int4:
	$(CC) $(CFLAGS) $(CUDA_CFLAGS) $< -o $@ $(shell pkg-config --cflags --libs octile) \
	    -Wl,-rpath,$(shell pkg-config --variable=libdir octile) $(CUDA_LIBS)

# The linker prefers a shared library unless the archive is named.
example_static: main.c common.h
	$(CC) $(CFLAGS) $(CUDA_CFLAGS) $< -o $@ \
	    $(subst -loctile,-l:liboctile.a,$(shell pkg-config --static --cflags --libs octile))
