/* Preloaded into the soul and its children, to redirect the path arguments of libc functions. That gives them the
 * sandbox's certificate authority and, under Landlock, a private /tmp. It confines nothing: the kernel still denies
 * access to the original paths.
 *
 * GATE_REDIRECTS holds pairs of lines: a source file or directory, and its target. The first matching pair applies.
 * A `!` before a pair marks a certificate trust store, which the gate writes only on request.
 *
 * This library also tags some system calls with LIBC_TAG in their unused sixth argument, for the filter in
 * launcher.c. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <pwd.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    TRUST_STORE_REQUEST_DESCRIPTOR = -443, /* see network.py */
    LIBC_TAG = 0x67617465,
    /* O_CLOEXEC, O_PATH and F_GETFL, since this file does not include <fcntl.h>. */
    OPEN_CLOEXEC = 02000000,
    OPEN_PATH = 010000000,
    FCNTL_GETFL = 3,
    CLONE3_NUMBER = 435, /* older headers lack SYS_clone3 */
};

/* The environment variables that this library needs in every child process. */
static const char *const REQUIRED_PREFIXES[] = {"GATE_REDIRECTS=", "LD_PRELOAD=", "LD_LIBRARY_PATH="};
enum { REDIRECTS_INDEX = 0, REQUIRED_VARIABLE_COUNT = sizeof REQUIRED_PREFIXES / sizeof *REQUIRED_PREFIXES };
static char *inherited_variables[REQUIRED_VARIABLE_COUNT];

/* Every argument type used here is passed in an integer register, so one signature forwards any call. */
typedef long LibcFunction(long, long, long, long, long, long);

/* The definition of the function `name` that this library overrides. */
#define GET_ORIGINAL(name) \
    ({ \
        static LibcFunction *original; \
        if (!original) { \
            original = (LibcFunction *)dlsym(RTLD_NEXT, #name); \
        } \
        original; \
    })

/* Begin the definition of `wrapped_NAME`, which is exported as NAME. */
#define DEFINE_WRAPPER(name) \
    long wrapped_##name(long, long, long, long, long, long) __asm__(#name); \
    long wrapped_##name(long arg1, long arg2, long arg3, long arg4, long arg5, long arg6)

/* The result is valid until the end of the enclosing block. */
#define REDIRECT(path) (long)redirect_path((const char *)(path), (char[PATH_MAX + 1]){0})

const char *__asan_default_options(void) {
    return "verify_asan_link_order=0";
}

/* Return the entry of `environment` that starts with `prefix`, or NULL. */
static char *find_variable(char **environment, const char *prefix) {
    for (char **entry = environment; entry && *entry; entry++) {
        if (strncmp(*entry, prefix, strlen(prefix)) == 0) {
            return *entry;
        }
    }
    return NULL;
}

__attribute__((constructor)) static void save_inherited_variables(void) {
    if (inherited_variables[REDIRECTS_INDEX]) {
        return;
    }
    for (int index = 0; index < REQUIRED_VARIABLE_COUNT; index++) {
        inherited_variables[index] = find_variable(environ, REQUIRED_PREFIXES[index]);
    }
}

/* Block until the gate has written the trust store. */
static void request_trust_store(void) {
    static int is_requested;
    int saved_errno = errno;
    while (!is_requested && syscall(SYS_listen, TRUST_STORE_REQUEST_DESCRIPTOR, 0) != 0 && errno == EINTR) {
        continue;
    }
    is_requested = 1;
    errno = saved_errno;
}

/* One pair of lines of GATE_REDIRECTS. Neither path is NUL-terminated. */
struct redirect_rule {
    int is_trust_store;
    const char *source;
    size_t source_length;
    const char *target;
    size_t target_length;
};

/* Parse the first pair of lines of `text` into `rule`. Return the remaining text, or NULL if there is no pair. */
static const char *parse_rule(const char *text, struct redirect_rule *rule) {
    const char *source_end = strchr(text, '\n');
    if (!source_end) {
        return NULL;
    }
    const char *target_end = strchr(source_end + 1, '\n');
    if (!target_end) {
        return NULL;
    }
    rule->is_trust_store = text[0] == '!';
    rule->source = rule->is_trust_store ? text + 1 : text;
    rule->source_length = source_end - rule->source;
    rule->target = source_end + 1;
    rule->target_length = target_end - rule->target;
    return target_end + 1;
}

static int matches_rule(const char *path, const struct redirect_rule *rule) {
    if (strncmp(path, rule->source, rule->source_length) != 0) {
        return 0;
    }
    return path[rule->source_length] == '\0' || path[rule->source_length] == '/';
}

/* Write the target of `path` to `buffer` and return `buffer`. Return `path` if no rule applies. */
static const char *redirect_path(const char *path, char *buffer) {
    save_inherited_variables(); /* another library's constructor may run before this library's */
    if (!path || path[0] != '/' || !inherited_variables[REDIRECTS_INDEX]) {
        return path;
    }
    while (path[1] == '/') {
        path++;
    }
    const char *rules_text = inherited_variables[REDIRECTS_INDEX] + strlen(REQUIRED_PREFIXES[REDIRECTS_INDEX]);
    struct redirect_rule rule;
    while ((rules_text = parse_rule(rules_text, &rule))) {
        if (!matches_rule(path, &rule)) {
            continue;
        }
        const char *suffix = path + rule.source_length;
        if (rule.target_length + strlen(suffix) >= PATH_MAX) {
            break;
        }
        if (rule.is_trust_store) {
            request_trust_store();
        }
        memcpy(buffer, rule.target, rule.target_length);
        strcpy(buffer + rule.target_length, suffix);
        return buffer;
    }
    return path;
}

#define REDIRECT_ARG1(name) \
    DEFINE_WRAPPER(name) { \
        return GET_ORIGINAL(name)(REDIRECT(arg1), arg2, arg3, arg4, arg5, arg6); \
    }
#define REDIRECT_ARG2(name) \
    DEFINE_WRAPPER(name) { \
        return GET_ORIGINAL(name)(arg1, REDIRECT(arg2), arg3, arg4, arg5, arg6); \
    }
#define REDIRECT_ARG3(name) \
    DEFINE_WRAPPER(name) { \
        return GET_ORIGINAL(name)(arg1, arg2, REDIRECT(arg3), arg4, arg5, arg6); \
    }
#define REDIRECT_ARG1_AND_ARG2(name) \
    DEFINE_WRAPPER(name) { \
        return GET_ORIGINAL(name)(REDIRECT(arg1), REDIRECT(arg2), arg3, arg4, arg5, arg6); \
    }
#define REDIRECT_ARG2_AND_ARG4(name) \
    DEFINE_WRAPPER(name) { \
        return GET_ORIGINAL(name)(arg1, REDIRECT(arg2), arg3, REDIRECT(arg4), arg5, arg6); \
    }
#define WITH_64_VARIANT(define_wrapper, name) \
    define_wrapper(name) \
    define_wrapper(name##64)

WITH_64_VARIANT(REDIRECT_ARG1, open)
WITH_64_VARIANT(REDIRECT_ARG1, creat)
WITH_64_VARIANT(REDIRECT_ARG1, fopen)
WITH_64_VARIANT(REDIRECT_ARG1, freopen)
WITH_64_VARIANT(REDIRECT_ARG1, truncate)
WITH_64_VARIANT(REDIRECT_ARG1, stat)
WITH_64_VARIANT(REDIRECT_ARG1, lstat)
WITH_64_VARIANT(REDIRECT_ARG1, statfs)
WITH_64_VARIANT(REDIRECT_ARG1, statvfs)
WITH_64_VARIANT(REDIRECT_ARG1, scandir)
WITH_64_VARIANT(REDIRECT_ARG1, ftw)
WITH_64_VARIANT(REDIRECT_ARG1, nftw)
WITH_64_VARIANT(REDIRECT_ARG1, glob)
REDIRECT_ARG1(__open_2)
REDIRECT_ARG1(__open64_2)
REDIRECT_ARG1(opendir)
REDIRECT_ARG1(access)
REDIRECT_ARG1(eaccess)
REDIRECT_ARG1(euidaccess)
REDIRECT_ARG1(pathconf)
REDIRECT_ARG1(mkdir)
REDIRECT_ARG1(rmdir)
REDIRECT_ARG1(unlink)
REDIRECT_ARG1(remove)
REDIRECT_ARG1(mkfifo)
REDIRECT_ARG1(mknod)
REDIRECT_ARG1(chmod)
REDIRECT_ARG1(lchmod)
REDIRECT_ARG1(readlink)
REDIRECT_ARG1(__readlink_chk)
REDIRECT_ARG1(getxattr)
REDIRECT_ARG1(lgetxattr)
REDIRECT_ARG1(setxattr)
REDIRECT_ARG1(lsetxattr)
REDIRECT_ARG1(removexattr)
REDIRECT_ARG1(lremovexattr)
REDIRECT_ARG1(chown)
REDIRECT_ARG1(lchown)
REDIRECT_ARG1(utime)
REDIRECT_ARG1(utimes)
REDIRECT_ARG1(lutimes)
REDIRECT_ARG1(listxattr)
REDIRECT_ARG1(llistxattr)
REDIRECT_ARG1(__realpath_chk)
REDIRECT_ARG1(canonicalize_file_name)

WITH_64_VARIANT(REDIRECT_ARG2, openat)
WITH_64_VARIANT(REDIRECT_ARG2, fstatat)
WITH_64_VARIANT(REDIRECT_ARG2, __xstat)
WITH_64_VARIANT(REDIRECT_ARG2, __lxstat)
REDIRECT_ARG2(utimensat)
REDIRECT_ARG2(futimesat)
REDIRECT_ARG2(fchownat)
REDIRECT_ARG2(__openat_2)
REDIRECT_ARG2(__openat64_2)
REDIRECT_ARG2(statx)
REDIRECT_ARG2(faccessat)
REDIRECT_ARG2(mkdirat)
REDIRECT_ARG2(unlinkat)
REDIRECT_ARG2(mkfifoat)
REDIRECT_ARG2(mknodat)
REDIRECT_ARG2(fchmodat)
REDIRECT_ARG2(readlinkat)
REDIRECT_ARG2(posix_spawn_file_actions_addchdir_np)

WITH_64_VARIANT(REDIRECT_ARG3, __fxstatat)
REDIRECT_ARG3(posix_spawn_file_actions_addopen)

REDIRECT_ARG1_AND_ARG2(rename)
REDIRECT_ARG1_AND_ARG2(link)
REDIRECT_ARG1_AND_ARG2(symlink)

REDIRECT_ARG2_AND_ARG4(renameat)
REDIRECT_ARG2_AND_ARG4(renameat2)
REDIRECT_ARG2_AND_ARG4(linkat)

/* Redirect a relative path too: `mkdir -p /var/tmp/x` enters one directory at a time. */
DEFINE_WRAPPER(chdir) {
    char absolute_path[PATH_MAX];
    char *path = (char *)arg1;
    int is_relative = path && path[0] && path[0] != '/';
    if (is_relative && getcwd(absolute_path, PATH_MAX) && strlen(absolute_path) + strlen(path) + 1 < PATH_MAX) {
        strcat(absolute_path, "/");
        strcat(absolute_path, path);
        path = absolute_path;
    }
    return GET_ORIGINAL(chdir)(REDIRECT(path), arg2, arg3, arg4, arg5, arg6);
}

/* Before glibc 2.36, dlsym returns an old version of realpath that requires an output buffer. */
DEFINE_WRAPPER(realpath) {
    LibcFunction *resolve_path = arg2 ? GET_ORIGINAL(realpath) : GET_ORIGINAL(canonicalize_file_name);
    return resolve_path(REDIRECT(arg1), arg2, arg3, arg4, arg5, arg6);
}

DEFINE_WRAPPER(symlinkat) {
    return GET_ORIGINAL(symlinkat)(REDIRECT(arg1), arg2, REDIRECT(arg3), arg4, arg5, arg6);
}

/* Return whether the kernel would flush `descriptor`. For any other, the untagged call returns the kernel's error. */
static int is_flushable(int descriptor) {
    struct stat status;
    long flags = syscall(SYS_fcntl, descriptor, FCNTL_GETFL);
    if (flags < 0 || (flags & OPEN_PATH) || syscall(SYS_fstat, descriptor, &status) != 0) {
        return 0;
    }
    return S_ISREG(status.st_mode) || S_ISDIR(status.st_mode);
}

#define DEFINE_TAGGED_FLUSH(name) \
    int name(int descriptor) { \
        long tag = is_flushable(descriptor) ? LIBC_TAG : 0; \
        return syscall(SYS_##name, descriptor, 0L, 0L, 0L, 0L, tag); \
    }
DEFINE_TAGGED_FLUSH(fsync)
DEFINE_TAGGED_FLUSH(fdatasync)
DEFINE_TAGGED_FLUSH(syncfs)

/* libc has no wrapper for clone3, so a program's own call passes through here and libc's internal calls do not. */
typedef long SyscallFunction(long, long, long, long, long, long, long);
long wrapped_syscall(long, long, long, long, long, long, long) __asm__("syscall");
long wrapped_syscall(long syscall_number, long arg1, long arg2, long arg3, long arg4, long arg5, long arg6) {
    /* Never assign to `arg6`: on x86-64 it is in the caller's stack frame, and the caller may pass fewer arguments. */
    long last_argument = syscall_number == CLONE3_NUMBER ? LIBC_TAG : arg6;
    return ((SyscallFunction *)GET_ORIGINAL(syscall))(syscall_number, arg1, arg2, arg3, arg4, arg5, last_argument);
}

/* Call `create_file` on the redirected `template`, and copy the file name that libc generated back to `template`. */
static long create_from_template(LibcFunction *create_file, char *template, long arg2, long arg3) {
    char *redirected_template = (char *)REDIRECT(template);
    long result = create_file((long)redirected_template, arg2, arg3, 0, 0, 0);
    char *file_name = strrchr(template, '/');
    if (file_name) {
        memmove(file_name, strrchr(redirected_template, '/'), strlen(file_name));
    }
    return result == (long)redirected_template ? (long)template : result; /* mkdtemp returns its argument */
}

#define REDIRECT_TEMPLATE(name) \
    DEFINE_WRAPPER(name) { \
        return create_from_template(GET_ORIGINAL(name), (char *)arg1, arg2, arg3); \
    }
WITH_64_VARIANT(REDIRECT_TEMPLATE, mkstemp)
WITH_64_VARIANT(REDIRECT_TEMPLATE, mkostemp)
WITH_64_VARIANT(REDIRECT_TEMPLATE, mkstemps)
WITH_64_VARIANT(REDIRECT_TEMPLATE, mkostemps)
REDIRECT_TEMPLATE(mkdtemp)

static long open_unlinked_file(void) {
    char path[] = "/tmp/tmpfXXXXXX";
    int descriptor = wrapped_mkstemp((long)path, 0, 0, 0, 0, 0);
    if (descriptor < 0) {
        return 0;
    }
    wrapped_unlink((long)path, 0, 0, 0, 0, 0);
    return (long)fdopen(descriptor, "w+");
}

#define REDIRECT_TMPFILE(name) \
    DEFINE_WRAPPER(name) { \
        return open_unlinked_file(); \
    }
WITH_64_VARIANT(REDIRECT_TMPFILE, tmpfile)

static void format_shared_memory_path(char path[PATH_MAX], const char *name) {
    snprintf(path, PATH_MAX, "/dev/shm/%s", name);
}

DEFINE_WRAPPER(shm_open) {
    char path[PATH_MAX];
    format_shared_memory_path(path, (char *)arg1);
    return wrapped_open((long)path, arg2 | OPEN_CLOEXEC, arg3, 0, 0, 0);
}

DEFINE_WRAPPER(shm_unlink) {
    char path[PATH_MAX];
    format_shared_memory_path(path, (char *)arg1);
    return wrapped_unlink((long)path, 0, 0, 0, 0, 0);
}

/* The host's user database is not visible in the sandbox. The soul's own account has the sandbox's home directory. */
int getpwuid_r(uid_t user_id, struct passwd *entry, char *buffer, size_t buffer_size, struct passwd **result) {
    const char *home_directory = getenv("HOME") ?: "/";
    *result = NULL;
    if (user_id != geteuid()) {
        return 0;
    }
    if (strlen(home_directory) >= buffer_size) {
        return ERANGE;
    }
    *entry = (struct passwd){
        .pw_name = getenv("USER") ?: "soul",
        .pw_passwd = "x",
        .pw_uid = user_id,
        .pw_gid = getegid(),
        .pw_gecos = "",
        .pw_dir = strcpy(buffer, home_directory),
        .pw_shell = "/bin/sh",
    };
    *result = entry;
    return 0;
}

struct passwd *getpwuid(uid_t user_id) {
    static struct passwd entry;
    static char buffer[PATH_MAX];
    struct passwd *result;
    getpwuid_r(user_id, &entry, buffer, sizeof buffer, &result);
    return result;
}

static size_t count_variables(char **environment) {
    size_t variable_count = 0;
    while (environment && environment[variable_count]) {
        variable_count++;
    }
    return variable_count;
}

/* Copy `environment` to `buffer` and return `buffer`. If it lacks GATE_REDIRECTS, append the required variables that
 * it lacks, so that a child with its own environment still sees the same files. */
static long extend_environment(char **environment, char **buffer) {
    size_t variable_count = count_variables(environment);
    memcpy(buffer, environment, variable_count * sizeof *buffer);
    if (!find_variable(environment, REQUIRED_PREFIXES[REDIRECTS_INDEX])) {
        for (int index = 0; index < REQUIRED_VARIABLE_COUNT; index++) {
            if (inherited_variables[index] && !find_variable(environment, REQUIRED_PREFIXES[index])) {
                buffer[variable_count] = inherited_variables[index];
                variable_count++;
            }
        }
    }
    buffer[variable_count] = NULL;
    return (long)buffer;
}

/* The result is on the stack of the calling function. */
#define EXTEND_ENVIRONMENT(environment) \
    extend_environment( \
        (char **)(environment), \
        __builtin_alloca((count_variables((char **)(environment)) + REQUIRED_VARIABLE_COUNT + 1) * sizeof(char *)))

/* The other exec functions call the static `redirect_NAME`: the program may define the exported NAME itself. */
#define REDIRECT_EXEC(name) \
    static long redirect_##name(long program, long arguments, long given_environment) { \
        long environment = EXTEND_ENVIRONMENT(given_environment); \
        return GET_ORIGINAL(name)(REDIRECT(program), arguments, environment, 0, 0, 0); \
    } \
    DEFINE_WRAPPER(name) { \
        return redirect_##name(arg1, arg2, arg3); \
    }
REDIRECT_EXEC(execve)
REDIRECT_EXEC(execvpe)

#define REDIRECT_SPAWN(name) \
    DEFINE_WRAPPER(name) { \
        long environment = EXTEND_ENVIRONMENT(arg6); \
        return GET_ORIGINAL(name)(arg1, REDIRECT(arg2), arg3, arg4, arg5, environment); \
    }
REDIRECT_SPAWN(posix_spawn)
REDIRECT_SPAWN(posix_spawnp)

DEFINE_WRAPPER(execv) {
    return redirect_execve(arg1, arg2, (long)environ);
}

DEFINE_WRAPPER(execvp) {
    return redirect_execvpe(arg1, arg2, (long)environ);
}

/* `environment_expression` is evaluated once `variadic_arguments` is past the NULL that ends the arguments. */
#define REDIRECT_VARIADIC_EXEC(name, exec_function, environment_expression) \
    int name(const char *program, const char *first_argument, ...) { \
        va_list variadic_arguments; \
        size_t argument_count = 1; \
        va_start(variadic_arguments, first_argument); \
        while (va_arg(variadic_arguments, char *)) { \
            argument_count++; \
        } \
        va_end(variadic_arguments); \
        const char *arguments[argument_count + 1]; \
        arguments[0] = first_argument; \
        va_start(variadic_arguments, first_argument); \
        for (size_t index = 0; arguments[index]; index++) { \
            arguments[index + 1] = va_arg(variadic_arguments, char *); \
        } \
        long environment = (long)(environment_expression); \
        va_end(variadic_arguments); \
        return exec_function((long)program, (long)arguments, environment); \
    }
REDIRECT_VARIADIC_EXEC(execl, redirect_execve, environ)
REDIRECT_VARIADIC_EXEC(execlp, redirect_execvpe, environ)
REDIRECT_VARIADIC_EXEC(execle, redirect_execve, va_arg(variadic_arguments, char **))
