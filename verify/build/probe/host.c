/* Runs the soul in the cffi module without starting Python, whose startup takes longer than most boots.
 *
 *   gate-host MODULE EXIT_DUMP
 *
 * Invariant: the module's symbols are global, because the runtime finds the soul's handler with dlsym. */
#include <dlfcn.h>
#include <stdio.h>

enum { EXIT_LOAD_FAILED = 127 }; /* as the dynamic loader exits */

typedef int MainFunction(int argc, char **argv);

int main(int argc, char **argv) {
    void *module = dlopen(argv[1], RTLD_NOW | RTLD_GLOBAL);
    if (!module) {
        fprintf(stderr, "%s\n", dlerror());
        return EXIT_LOAD_FAILED;
    }
    MainFunction *wrapped_main = (MainFunction *)dlsym(module, "__wrap_main");
    return wrapped_main(2, (char *[]){"soul", argv[2], NULL});
}
