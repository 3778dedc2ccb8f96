/* Detects a soul that executes its own program: the probe does not survive exec. Other programs run unchanged. */

typedef int ExecFunction(const char *path, char *const argv[], char *const envp[]);

static int is_own_program(const char *path) {
    struct stat target_status;
    struct stat own_status;
    if (!strcmp(path, "soul")) return 1; /* the argv[0] that host.c passes */
    if (!strcmp(path, "/proc/self/exe")) return 1;
    if (syscall(SYS_newfstatat, AT_FDCWD, path, &target_status, 0)) return 0;
    if (syscall(SYS_newfstatat, AT_FDCWD, "/proc/self/exe", &own_status, 0)) return 0;
    return target_status.st_dev == own_status.st_dev && target_status.st_ino == own_status.st_ino;
}

DECLARE_REAL(execve);
DECLARE_REAL(execvpe);

/* Call `real_function`, which may be the sandbox's wrapper. It is NULL if the soul defines `function_name` itself; the
 * other exec functions must work even then, so they call libc's. */
static int execute_program(
    ExecFunction *real_function, const char *function_name, const char *path, char *const argv[], char *const envp[]
) {
    if (is_own_program(path)) emit_detach("exec");
    if (!real_function) real_function = (ExecFunction *)dlsym(RTLD_NEXT, function_name);
    return real_function(path, argv, envp);
}

int __wrap_execve(const char *path, char *const argv[], char *const envp[]) {
    return execute_program(__real_execve, "execve", path, argv, envp);
}

int __wrap_execvpe(const char *file, char *const argv[], char *const envp[]) {
    return execute_program(__real_execvpe, "execvpe", file, argv, envp);
}

int __wrap_execv(const char *path, char *const argv[]) { return __wrap_execve(path, argv, environ); }

int __wrap_execvp(const char *file, char *const argv[]) { return __wrap_execvpe(file, argv, environ); }

/* Call `execute` with the NULL-terminated arguments of an execl function. With `has_envp`, the environment follows. */
static int execute_argument_list(
    ExecFunction *execute, int has_envp, const char *path, const char *first_argument, va_list arguments
) {
    va_list arguments_copy;
    size_t argument_count = 0;
    va_copy(arguments_copy, arguments);
    for (const char *argument = first_argument; argument; argument = va_arg(arguments_copy, const char *)) {
        argument_count++;
    }
    va_end(arguments_copy);
    char *argv[argument_count + 1];
    argv[0] = (char *)first_argument;
    for (size_t index = 1; index <= argument_count; index++) argv[index] = va_arg(arguments, char *);
    return execute(path, argv, has_envp ? va_arg(arguments, char **) : environ);
}

#define EXECL_BODY(execute, has_envp)                                                           \
    {                                                                                           \
        va_list arguments;                                                                      \
        va_start(arguments, first_argument);                                                    \
        int result = execute_argument_list(execute, has_envp, path, first_argument, arguments); \
        va_end(arguments);                                                                      \
        return result;                                                                          \
    }

int __wrap_execl(const char *path, const char *first_argument, ...) EXECL_BODY(__wrap_execve, 0)
int __wrap_execle(const char *path, const char *first_argument, ...) EXECL_BODY(__wrap_execve, 1)
int __wrap_execlp(const char *path, const char *first_argument, ...) EXECL_BODY(__wrap_execvpe, 0)
