// Makes calls of the CPU kernels, for qemu.py: replay MEMORY ADDRESS SIZE
//
// The file MEMORY is mapped at ADDRESS, and starts with each call's arguments. A call is a line of input,
//   LIBRARY FUNCTION THREADS COUNT [OFFSET MATMUL]...
// and its result is a line of output. The `matmul` field at each OFFSET is first filled from the library MATMUL.

#include <dlfcn.h>
#include <err.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "api.h"

static void *symbol(const char *library, const char *name) {
    void *loaded = dlopen(library, RTLD_NOW), *found = loaded ? dlsym(loaded, name) : NULL;
    if (!found) errx(1, "%s", dlerror());
    return found;
}

int main(int count, char **words) {
    char *memory = (char *)atoll(words[2]), library[64], name[64], matmul[64];
    if (mmap(memory, atoll(words[3]), PROT_READ | PROT_WRITE, MAP_SHARED, open(words[1], O_RDWR), 0) != memory) err(1, "mmap");
    for (int threads, linears, offset; scanf("%63s %63s %d %d", library, name, &threads, &linears) == 4; fflush(stdout)) {
        while (linears-- && scanf("%d %63s", &offset, matmul) == 2)
            *(uintptr_t *)(memory + offset) = ((uintptr_t (*)(void))symbol(matmul, "moe_matmul"))();
        void *function = symbol(library, name);
        if (!strcmp(name, "moe_instruction_set")) puts(((const char *(*)(void))function)());
        else if (!threads) printf("%d\n", ((int (*)(void))function)());
        else printf("%d\n", ((int (*)(void *, Team *))function)(memory, &(Team){threads}));
    }
}
