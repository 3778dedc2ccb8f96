/* Confines programs. Only this file applies Landlock and seccomp, for every backend.
 *
 *   launcher LANDLOCK_ABI PATH_RULE... soul CONTROL_SOCKET
 *   launcher LANDLOCK_ABI PATH_RULE... tool PROGRAM ARGUMENT...
 *   launcher self-test        (run as a sandboxed program: listens on a port and exits)
 *
 * LANDLOCK_ABI is the ABI version to use, or 0 inside namespaces. A PATH_RULE is an access letter (see
 * `get_access_rights`) followed by an absolute path.
 *
 * Invariants:
 * - A build tool cannot create a socket.
 * - Souls run one at a time, as the gate requests on the descriptor CONTROL_SOCKET (supervisor.py).
 * - A soul cannot create a socket itself. Each such call notifies the gate (network.py), which requests sockets from
 *   this process, so that they belong to the sandbox's network namespace.
 * - When CONTROL_SOCKET closes, every process started here is killed.
 * - The first matching rule of the seccomp filter decides, so the order of the rules matters. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/audit.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#if defined(__x86_64__)
#define NATIVE_ARCHITECTURE AUDIT_ARCH_X86_64
#elif defined(__aarch64__)
#define NATIVE_ARCHITECTURE AUDIT_ARCH_AARCH64
#else
#error "the sandbox runs on x86-64 and AArch64"
#endif

/* System calls from 424 up have the same number on every architecture, and older headers lack them. */
#ifndef SYS_io_uring_setup
#define SYS_io_uring_setup 425
#endif
#ifndef SYS_clone3
#define SYS_clone3 435
#endif
#ifndef SYS_openat2
#define SYS_openat2 437
#endif
#ifndef SYS_pidfd_getfd
#define SYS_pidfd_getfd 438
#endif
#ifndef SYS_fchmodat2
#define SYS_fchmodat2 452
#endif

enum {
    LANDLOCK_CREATE_RULESET = 444,
    LANDLOCK_ADD_RULE = 445,
    LANDLOCK_RESTRICT_SELF = 446,
    FIRST_UNREVIEWED_SYSCALL = 463, /* the filter is not known to confine calls from this number up */
};

/* The Landlock ABI version that introduced each feature. */
enum {
    MIN_ABI_FOR_REFER = 2,
    MIN_ABI_FOR_TRUNCATE = 3,
    MIN_ABI_FOR_IOCTL_DEV = 5,
    MIN_ABI_FOR_SCOPES = 6,
};

/* From linux/landlock.h, which older systems lack. */
enum {
    ACCESS_EXECUTE = 1 << 0,
    ACCESS_WRITE_FILE = 1 << 1,
    ACCESS_READ_FILE = 1 << 2,
    ACCESS_READ_DIR = 1 << 3,
    ACCESS_MAKE_CHAR = 1 << 6,
    ACCESS_MAKE_BLOCK = 1 << 11,
    ACCESS_REFER = 1 << 13,
    ACCESS_TRUNCATE = 1 << 14,
    ACCESS_IOCTL_DEV = 1 << 15,
    ACCESS_ALL_OF_ABI_1 = ACCESS_REFER - 1,
    RULE_PATH_BENEATH = 1,
    SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS = 3,
};

struct ruleset_attributes {
    uint64_t handled_file_access;
    uint64_t handled_network_access;
    uint64_t scopes;
};

struct __attribute__((packed)) path_beneath_attributes {
    uint64_t allowed_access;
    int32_t descriptor;
};

/* The kernel's struct clone_args, up to `set_tid_size`. */
struct clone_arguments {
    uint64_t flags;
    uint64_t pidfd;
    uint64_t child_tid;
    uint64_t parent_tid;
    uint64_t exit_signal;
    uint64_t stack;
    uint64_t stack_size;
    uint64_t tls;
    uint64_t set_tid;
    uint64_t set_tid_size;
};

/* A request on the control socket is one of these bytes and an operand byte. */
enum {
    REQUEST_SOCKETS = 'S', /* the operand is an address family */
    REQUEST_SIGNAL = 'K',  /* the operand is a signal number */
    REQUEST_RUN = 'R',
    REQUEST_SIZE = 2,
};

/* The indexes of the descriptors attached to REQUEST_RUN. The program inherits all from FIRST_INHERITED_INDEX on. */
enum { COMMAND_INDEX, STATUS_INDEX, FIRST_INHERITED_INDEX };

enum {
    MAX_DESCRIPTOR_COUNT = 16,    /* in one message */
    SOCKET_BATCH_SIZE = 12,       /* must equal _SOCKET_BATCH_SIZE in supervisor.py */
    FIRST_CHILD_PID = 2,          /* in a PID namespace, whose process 1 is the supervisor */
    MAX_EXEC_ATTEMPT_COUNT = 5000,
    EXEC_RETRY_MICROSECONDS = 1000,
    LAUNCH_FAILURE_STATUS = 125,
    WAIT_KILLABLE_RECV = 1 << 5,  /* SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV, which older kernels reject */
    LIBC_TAG = 0x67617465,        /* the sixth argument of a system call that redirect.c made */
    IOCTL_TYPE_MASK = 0xff00,
    BTRFS_IOCTL_TYPE = 0x94,
};

union descriptor_buffer {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(MAX_DESCRIPTOR_COUNT * sizeof(int))];
};

/* BPF loads 32 bits at a time, so a rule tests one half of an argument. */
#define LOW_WORD(argument_index) (2 * (argument_index))
#define HIGH_WORD(argument_index) (2 * (argument_index) + 1)
#define LIBC_TAG_WORD LOW_WORD(5)
#define ALL_BITS (~0u)
#define CREATE_FLAGS (O_CREAT | (O_TMPFILE & ~O_DIRECTORY))

#define RETURN_ERROR(error_number) (SECCOMP_RET_ERRNO | (error_number))
#define RETURN_SUCCESS RETURN_ERROR(0)
#define LOAD_FIELD(field) add_instruction(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field), 0, 0)
#define NOTIFY(name) add_notify_rule(SYS_##name, #name)
#define NOTIFY_IF_ANY_BIT(name, word, mask) add_argument_notify_rule(SYS_##name, #name, word, mask, BPF_JGT, 0)
#define NOTIFY_IF_EQUAL(name, word, mask, value) add_argument_notify_rule(SYS_##name, #name, word, mask, BPF_JEQ, value)

static struct sock_filter filter[512];
static unsigned short instruction_count;
static int landlock_abi;
static char **path_rules;
static char notified_syscalls[4096]; /* "number=name ...", so that the gate needs no table of its own */

static void exit_with_error(const char *operation) {
    fprintf(stderr, "sandbox: %s: %s\n", operation, strerror(errno));
    _exit(LAUNCH_FAILURE_STATUS);
}

static uint64_t get_access_rights(char access_letter) {
    switch (access_letter) {
    case 'l': /* list directories */
        return ACCESS_READ_DIR;
    case 'f': /* read files */
        return ACCESS_EXECUTE | ACCESS_READ_FILE;
    case 'r': /* read files and list directories */
        return ACCESS_EXECUTE | ACCESS_READ_FILE | ACCESS_READ_DIR;
    case 'd': /* use a device */
        return ACCESS_READ_FILE | ACCESS_WRITE_FILE | ACCESS_TRUNCATE;
    default: /* 'w': everything except creating a device */
        return ~(ACCESS_MAKE_CHAR | ACCESS_MAKE_BLOCK);
    }
}

static int is_path_rule(const char *argument) {
    return argument && argument[0] && argument[1] == '/';
}

static uint64_t get_supported_rights(void) {
    uint64_t rights = ACCESS_ALL_OF_ABI_1;
    if (landlock_abi >= MIN_ABI_FOR_REFER) {
        rights |= ACCESS_REFER;
    }
    if (landlock_abi >= MIN_ABI_FOR_TRUNCATE) {
        rights |= ACCESS_TRUNCATE;
    }
    if (landlock_abi >= MIN_ABI_FOR_IOCTL_DEV) {
        rights |= ACCESS_IOCTL_DEV;
    }
    return rights;
}

static void add_path_rule(int ruleset, const char *path_rule) {
    char access_letter = path_rule[0];
    const char *path = path_rule + 1;
    int open_flags = access_letter == 'f' ? O_PATH | O_NOFOLLOW : O_PATH;
    struct path_beneath_attributes attributes = {
        .allowed_access = get_access_rights(access_letter) & get_supported_rights(),
        .descriptor = open(path, open_flags),
    };
    struct stat status;
    if (fstat(attributes.descriptor, &status) != 0) {
        return; /* `path` does not exist on this host */
    }
    if (!S_ISDIR(status.st_mode)) {
        attributes.allowed_access &= ACCESS_EXECUTE | ACCESS_WRITE_FILE | ACCESS_READ_FILE | ACCESS_TRUNCATE;
    }
    if (syscall(LANDLOCK_ADD_RULE, ruleset, RULE_PATH_BENEATH, &attributes, 0) != 0) {
        exit_with_error(path);
    }
    close(attributes.descriptor);
}

static void apply_landlock_rules(void) {
    struct ruleset_attributes attributes = {.handled_file_access = get_supported_rights()};
    if (landlock_abi >= MIN_ABI_FOR_SCOPES) {
        attributes.scopes = SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS;
    }
    int ruleset = syscall(LANDLOCK_CREATE_RULESET, &attributes, sizeof attributes, 0);
    if (ruleset < 0) {
        exit_with_error("Landlock");
    }
    for (char **path_rule = path_rules; is_path_rule(*path_rule); path_rule++) {
        add_path_rule(ruleset, *path_rule);
    }
    if (syscall(LANDLOCK_RESTRICT_SELF, ruleset, 0) != 0) {
        exit_with_error("Landlock");
    }
    close(ruleset);
}

static void add_instruction(int opcode, uint32_t operand, int jump_if_true, int jump_if_false) {
    if (instruction_count == sizeof filter / sizeof *filter) {
        errno = E2BIG;
        exit_with_error("building the seccomp filter");
    }
    filter[instruction_count] = (struct sock_filter){opcode, jump_if_true, jump_if_false, operand};
    instruction_count++;
}

/* Every rule expects the system call's number in the accumulator, and leaves it there. */
static void add_rule(int syscall_number, uint32_t action) {
    add_instruction(BPF_JMP | BPF_JEQ, syscall_number, 0, 1);
    add_instruction(BPF_RET, action, 0, 0);
}

/* Add a rule that takes `action` if the argument word at index `word`, masked by `mask`, passes `comparison`. */
static void add_argument_rule(int syscall_number, int word, uint32_t mask, int comparison, uint32_t value,
                              uint32_t action) {
    add_instruction(BPF_JMP | BPF_JEQ, syscall_number, 0, 5); /* any other call skips the next five instructions */
    add_instruction(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args) + sizeof(uint32_t) * word, 0, 0);
    add_instruction(BPF_ALU | BPF_AND, mask, 0, 0);
    add_instruction(BPF_JMP | comparison, value, 0, 1);
    add_instruction(BPF_RET, action, 0, 0);
    LOAD_FIELD(nr);
}

static void record_syscall_name(int syscall_number, const char *name) {
    sprintf(notified_syscalls + strlen(notified_syscalls), "%d=%s ", syscall_number, name);
}

static void add_notify_rule(int syscall_number, const char *name) {
    add_rule(syscall_number, SECCOMP_RET_USER_NOTIF);
    record_syscall_name(syscall_number, name);
}

static void add_argument_notify_rule(int syscall_number, const char *name, int word, uint32_t mask, int comparison,
                                     uint32_t value) {
    add_argument_rule(syscall_number, word, mask, comparison, value, SECCOMP_RET_USER_NOTIF);
    record_syscall_name(syscall_number, name);
}

/* See network.py. */
static void filter_network_calls(void) {
    NOTIFY(socket);
    NOTIFY(bind);
    NOTIFY(listen);
    NOTIFY(connect);
    NOTIFY(getsockname);
    NOTIFY(getpeername);
    NOTIFY_IF_ANY_BIT(sendto, LOW_WORD(4), ALL_BITS);
    NOTIFY_IF_ANY_BIT(sendto, HIGH_WORD(4), ALL_BITS);
    /* Each of these would reach an address without `connect`. */
    NOTIFY_IF_ANY_BIT(sendto, LOW_WORD(3), MSG_FASTOPEN);
    NOTIFY_IF_ANY_BIT(sendmsg, LOW_WORD(2), MSG_FASTOPEN);
    NOTIFY_IF_ANY_BIT(sendmmsg, LOW_WORD(3), MSG_FASTOPEN);
    /* Linux returns the same error for the IP families. */
    add_argument_rule(SYS_socketpair, LOW_WORD(0), ALL_BITS, BPF_JGT, AF_UNIX, RETURN_ERROR(EOPNOTSUPP));
    NOTIFY_IF_ANY_BIT(socketpair, LOW_WORD(1), SOCK_DGRAM);
    NOTIFY_IF_EQUAL(setsockopt, LOW_WORD(1), ALL_BITS, IPPROTO_IP);
    NOTIFY_IF_EQUAL(setsockopt, LOW_WORD(1), ALL_BITS, IPPROTO_IPV6);
}

/* See file_metadata.py. */
static void filter_metadata_calls(void) {
    NOTIFY(fchmod);
    NOTIFY(fchmodat);
    NOTIFY(fchmodat2);
    NOTIFY(fchown);
    NOTIFY(fchownat);
    NOTIFY(setxattr);
    NOTIFY(lsetxattr);
    NOTIFY(fsetxattr);
    NOTIFY(removexattr);
    NOTIFY(lremovexattr);
    NOTIFY(fremovexattr);
#ifdef SYS_open
    NOTIFY(chmod);
    NOTIFY(chown);
    NOTIFY(lchown);
#endif
}

/* See denied_syscalls.py. */
static void filter_refused_calls(void) {
    NOTIFY(io_uring_setup);
    NOTIFY(shmget);
    NOTIFY(semget);
    NOTIFY(msgget);
    NOTIFY(mq_open);
    NOTIFY(ptrace);
    NOTIFY(process_vm_writev);
    NOTIFY(pidfd_getfd);
    NOTIFY(unshare);
    NOTIFY(setns);
    NOTIFY(bpf);
    NOTIFY(keyctl);
    NOTIFY(add_key);
    NOTIFY(request_key);
    NOTIFY(perf_event_open);
    NOTIFY(userfaultfd);
    NOTIFY(syslog);
    NOTIFY_IF_ANY_BIT(clone, LOW_WORD(0), CLONE_NEWUSER);
    /* libc tries clone3 for every new thread and falls back to clone, so only a direct call is recorded. */
    NOTIFY_IF_EQUAL(clone3, LIBC_TAG_WORD, ALL_BITS, LIBC_TAG);
    add_rule(SYS_clone3, RETURN_ERROR(ENOSYS));
}

/* Filter the calls on host resources that namespaces would isolate and that Landlock does not mediate. */
static void filter_shared_host_calls(void) {
    NOTIFY(setsid);
    NOTIFY(setpgid);
    NOTIFY(utimensat);
    NOTIFY(setpriority);
    NOTIFY(ioprio_set);
    NOTIFY_IF_ANY_BIT(prlimit64, LOW_WORD(0), ALL_BITS);
    NOTIFY(sched_setaffinity);
    NOTIFY(sched_setscheduler);
    NOTIFY(sched_setparam);
    NOTIFY(sched_setattr);
    NOTIFY_IF_EQUAL(kill, LOW_WORD(0), ALL_BITS, -1);
    NOTIFY(inotify_add_watch);
    NOTIFY(fanotify_init);
    NOTIFY(mq_unlink);
    NOTIFY(shmat);
    NOTIFY(shmctl);
    NOTIFY(semop);
    NOTIFY(semtimedop);
    NOTIFY(semctl);
    NOTIFY(msgsnd);
    NOTIFY(msgrcv);
    NOTIFY(msgctl);
    /* These change file attributes. */
    NOTIFY_IF_EQUAL(ioctl, LOW_WORD(1), IOCTL_TYPE_MASK, 'f' << 8);
    NOTIFY_IF_EQUAL(ioctl, LOW_WORD(1), IOCTL_TYPE_MASK, 'X' << 8);
    /* These manage btrfs subvolumes. */
    NOTIFY_IF_EQUAL(ioctl, LOW_WORD(1), IOCTL_TYPE_MASK, BTRFS_IOCTL_TYPE << 8);
    NOTIFY_IF_ANY_BIT(openat, LOW_WORD(2), CREATE_FLAGS | O_TRUNC);
    NOTIFY(openat2);
    NOTIFY(mkdirat);
    if (landlock_abi < MIN_ABI_FOR_TRUNCATE) {
        NOTIFY(truncate);
    }
#ifdef SYS_open
    NOTIFY(utime);
    NOTIFY(utimes);
    NOTIFY(futimesat);
    NOTIFY_IF_ANY_BIT(open, LOW_WORD(1), CREATE_FLAGS | O_TRUNC);
    NOTIFY(creat);
    NOTIFY(mkdir);
#endif
}

/* No workspace has to survive a power failure, so a flush is skipped once redirect.c has validated its descriptor. */
static void skip_validated_flushes(void) {
    add_argument_rule(SYS_fsync, LIBC_TAG_WORD, ALL_BITS, BPF_JEQ, LIBC_TAG, RETURN_SUCCESS);
    add_argument_rule(SYS_fdatasync, LIBC_TAG_WORD, ALL_BITS, BPF_JEQ, LIBC_TAG, RETURN_SUCCESS);
    add_argument_rule(SYS_syncfs, LIBC_TAG_WORD, ALL_BITS, BPF_JEQ, LIBC_TAG, RETURN_SUCCESS);
    add_rule(SYS_sync, RETURN_SUCCESS);
}

static void filter_rename_and_link_calls(void) {
    NOTIFY(renameat);
    NOTIFY(renameat2);
    NOTIFY(linkat);
#ifdef SYS_open
    NOTIFY(rename);
    NOTIFY(link);
#endif
}

/* See file_calls.py. */
static void filter_file_calls(void) {
    NOTIFY(openat);
    NOTIFY(openat2);
    NOTIFY(close);
    NOTIFY(unlinkat);
    NOTIFY(truncate);
    NOTIFY(ftruncate);
    NOTIFY(fsync);
    NOTIFY(fdatasync);
    NOTIFY(syncfs);
    NOTIFY(sync);
    NOTIFY(read);
    NOTIFY(readv);
    NOTIFY(pread64);
    NOTIFY(preadv);
    NOTIFY(preadv2);
    NOTIFY(write);
    NOTIFY(writev);
    NOTIFY(pwrite64);
    NOTIFY(pwritev);
    NOTIFY(pwritev2);
    NOTIFY(sendfile);
    NOTIFY(copy_file_range);
#ifdef SYS_open
    NOTIFY(open);
    NOTIFY(creat);
    NOTIFY(unlink);
    NOTIFY(rmdir);
#endif
}

static void drop_capabilities(void) {
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct empty_sets[2] = {{0}};
    if (syscall(SYS_capset, &header, empty_sets) != 0) {
        exit_with_error("dropping capabilities");
    }
}

/* Apply the restrictions that souls and build tools share, and start the filter. The caller appends its own rules. */
static void begin_confinement(uint32_t unreviewed_call_action) {
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0) {
        exit_with_error("no_new_privs");
    }
    if (landlock_abi) {
        apply_landlock_rules();
    }
    drop_capabilities();
    LOAD_FIELD(arch);
    add_instruction(BPF_JMP | BPF_JEQ, NATIVE_ARCHITECTURE, 1, 0);
    add_instruction(BPF_RET, SECCOMP_RET_KILL_PROCESS, 0, 0);
    LOAD_FIELD(nr);
    add_instruction(BPF_JMP | BPF_JGE, FIRST_UNREVIEWED_SYSCALL, 0, 1);
    add_instruction(BPF_RET, unreviewed_call_action, 0, 0);
}

static int install_filter(int flags) {
    add_instruction(BPF_RET, SECCOMP_RET_ALLOW, 0, 0);
    struct sock_fprog program = {.len = instruction_count, .filter = filter};
    return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &program);
}

static void exec_tool(char **command) {
    begin_confinement(RETURN_ERROR(ENOSYS));
    if (landlock_abi && landlock_abi < MIN_ABI_FOR_TRUNCATE) {
        add_rule(SYS_truncate, RETURN_ERROR(EPERM));
    }
    add_rule(SYS_io_uring_setup, RETURN_ERROR(ENOSYS));
    /* A daemon, such as a container engine, would read a hidden file on request. */
    add_rule(SYS_socket, RETURN_ERROR(EPERM));
    if (install_filter(0) != 0) {
        exit_with_error("seccomp");
    }
    execvp(command[0], command);
    exit_with_error(command[0]);
}

/* Return the descriptor from which the gate reads seccomp notifications, or -1. */
static int confine_soul(int watches_files) {
    begin_confinement(SECCOMP_RET_USER_NOTIF);
    filter_refused_calls();
    filter_network_calls();
    filter_metadata_calls();
    NOTIFY(timerfd_create); /* see runner/real_time_waits.py */
    NOTIFY(fallocate);      /* the only call that can fill a disk between two polls of its usage */
    if (landlock_abi) {
        filter_shared_host_calls();
    }
    if (watches_files || (landlock_abi && landlock_abi < MIN_ABI_FOR_REFER)) {
        filter_rename_and_link_calls();
    }
    if (watches_files) {
        filter_file_calls();
    } else {
        skip_validated_flushes();
    }
    int listener = install_filter(SECCOMP_FILTER_FLAG_NEW_LISTENER | WAIT_KILLABLE_RECV);
    if (listener >= 0) {
        return listener;
    }
    return install_filter(SECCOMP_FILTER_FLAG_NEW_LISTENER);
}

/* Send `text` with `descriptors` attached, and close them. */
static void send_message(int channel, const char *text, int *descriptors, int descriptor_count) {
    struct iovec payload = {.iov_base = (void *)text, .iov_len = strlen(text)};
    struct msghdr message = {.msg_iov = &payload, .msg_iovlen = 1};
    size_t descriptor_bytes = descriptor_count * sizeof *descriptors;
    union descriptor_buffer control = {
        .header = {.cmsg_len = CMSG_LEN(descriptor_bytes), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS},
    };
    if (descriptor_count > 0) {
        memcpy(CMSG_DATA(&control.header), descriptors, descriptor_bytes);
        message.msg_control = &control;
        message.msg_controllen = CMSG_SPACE(descriptor_bytes);
    }
    sendmsg(channel, &message, MSG_NOSIGNAL);
    for (int index = descriptor_count - 1; index >= 0; index--) {
        close(descriptors[index]);
    }
}

static void send_sockets(int control_socket, int family) {
    int sockets[SOCKET_BATCH_SIZE];
    int socket_count = 0;
    while (socket_count < SOCKET_BATCH_SIZE) {
        sockets[socket_count] = socket(family, SOCK_STREAM, 0);
        if (sockets[socket_count] < 0) {
            break;
        }
        socket_count++;
    }
    send_message(control_socket, "sockets", sockets, socket_count);
}

/* Return the NUL-terminated strings in `command_file`, as a NULL-terminated array. */
static char **read_command_fields(int command_file) {
    long file_size = lseek(command_file, 0, SEEK_END);
    char *text = mmap(NULL, file_size, PROT_READ, MAP_PRIVATE, command_file, 0);
    char **fields = calloc(file_size + 1, sizeof *fields);
    if (text == MAP_FAILED || !fields) {
        exit_with_error("reading the command");
    }
    long field_count = 0;
    for (char *field = text; field < text + file_size; field += strlen(field) + 1) {
        fields[field_count] = field;
        field_count++;
    }
    return fields;
}

/* Duplicate each inherited descriptor to its number in `target_numbers`. `descriptors` is updated: they first move
 * above the highest target, so that dup2 overwrites none of them. */
static void renumber_descriptors(int *descriptors, int descriptor_count, char **target_numbers) {
    int inherited_count = descriptor_count - FIRST_INHERITED_INDEX;
    int highest_target = 0;
    for (int index = 0; index < inherited_count; index++) {
        int target = atoi(target_numbers[index]);
        if (target > highest_target) {
            highest_target = target;
        }
    }
    for (int index = STATUS_INDEX; index < descriptor_count; index++) {
        descriptors[index] = fcntl(descriptors[index], F_DUPFD_CLOEXEC, highest_target + 1);
    }
    for (int index = 0; index < inherited_count; index++) {
        if (dup2(descriptors[FIRST_INHERITED_INDEX + index], atoi(target_numbers[index])) < 0) {
            exit_with_error("passing a descriptor");
        }
    }
}

static void set_process_attributes(void) {
    prctl(PR_SET_DUMPABLE, 1);
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    umask(022);
    personality(ADDR_NO_RANDOMIZE); /* older sanitizers cannot start under a recent kernel's wider randomisation */
}

/* Retry on ETXTBSY: a child that the gate forked while it wrote the executable briefly keeps it open for writing. */
static void exec_with_retries(char **command, char **environment) {
    for (int attempt_count = 1;; attempt_count++) {
        execve(command[0], command, environment);
        if (errno != ETXTBSY || attempt_count == MAX_EXEC_ATTEMPT_COUNT) {
            exit_with_error(command[0]);
        }
        usleep(EXEC_RETRY_MICROSECONDS);
    }
}

/* The fields of the command file are WATCHES_FILES, the target number of each inherited descriptor, VARIABLE_COUNT,
 * NAME=VALUE..., PROGRAM and ARGUMENT... */
static void exec_soul(int *descriptors, int descriptor_count) {
    char **fields = read_command_fields(descriptors[COMMAND_INDEX]);
    int watches_files = atoi(fields[0]);
    char **target_numbers = fields + 1;
    int inherited_count = descriptor_count - FIRST_INHERITED_INDEX;
    int variable_count = atoi(target_numbers[inherited_count]);
    char **variables = target_numbers + inherited_count + 1;
    char **command = variables + variable_count;
    char **environment = calloc(variable_count + 1, sizeof *environment);
    memcpy(environment, variables, variable_count * sizeof *environment);

    renumber_descriptors(descriptors, descriptor_count, target_numbers);
    set_process_attributes();
    int listener = confine_soul(watches_files);
    if (listener < 0) {
        exit_with_error("seccomp user notification");
    }
    send_message(descriptors[STATUS_INDEX], notified_syscalls, &listener, 1);
    exec_with_retries(command, environment);
}

/* Kill and reap every other process of the PID namespace or, without one, the process group of `program_pid`. */
static void kill_descendants(pid_t program_pid) {
    kill(getpid() == 1 ? -1 : -program_pid, SIGKILL);
    while (wait(NULL) > 0) {
        continue;
    }
}

/* Return 0 if this process can listen on a loopback port, and 1 otherwise. */
static int run_self_test(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int server = socket(AF_INET, SOCK_STREAM, 0);
    if (server < 0 || bind(server, (struct sockaddr *)&address, sizeof address) != 0) {
        return 1;
    }
    return listen(server, 1) != 0;
}

/* In a PID namespace every child gets FIRST_CHILD_PID, as in a container. That exposes a soul whose node ids derive
 * from its process id. */
static pid_t fork_with_fixed_pid(void) {
    if (getpid() != 1) {
        return fork();
    }
    pid_t child_pid = FIRST_CHILD_PID;
    struct clone_arguments arguments = {.exit_signal = SIGCHLD, .set_tid = (uintptr_t)&child_pid, .set_tid_size = 1};
    return syscall(SYS_clone3, &arguments, sizeof arguments);
}

static int can_fork_with_fixed_pid(void) {
    pid_t child_pid = fork_with_fixed_pid();
    if (child_pid == 0) {
        _exit(0);
    }
    return child_pid > 0 && waitpid(child_pid, NULL, 0) == child_pid;
}

/* Return the number of descriptors attached to the request, or -1 if `control_socket` has closed. */
static int receive_request(int control_socket, unsigned char request[REQUEST_SIZE], int *descriptors) {
    union descriptor_buffer control;
    struct iovec payload = {.iov_base = request, .iov_len = REQUEST_SIZE};
    struct msghdr message = {
        .msg_iov = &payload,
        .msg_iovlen = 1,
        .msg_control = &control,
        .msg_controllen = sizeof control,
    };
    if (recvmsg(control_socket, &message, MSG_CMSG_CLOEXEC) != REQUEST_SIZE) {
        return -1;
    }
    if (message.msg_controllen == 0) {
        return 0;
    }
    int descriptor_bytes = control.header.cmsg_len - CMSG_LEN(0);
    memcpy(descriptors, CMSG_DATA(&control.header), descriptor_bytes);
    return descriptor_bytes / sizeof *descriptors;
}

struct supervisor {
    int control_socket;
    int is_reusable;   /* whether every program can get the same process id */
    pid_t program_pid; /* 0 while no program runs */
    int status_socket; /* receives the program's wait status */
};

/* Reap every exited child. If one is the program, kill its descendants and send its wait status to the gate. */
static void reap_children(struct supervisor *supervisor) {
    int wait_status;
    pid_t exited_pid;
    while ((exited_pid = waitpid(-1, &wait_status, WNOHANG)) > 0) {
        if (exited_pid != supervisor->program_pid) {
            continue;
        }
        kill_descendants(supervisor->program_pid);
        supervisor->program_pid = 0;
        char status_text[16];
        sprintf(status_text, "%d", wait_status);
        send_message(supervisor->status_socket, status_text, NULL, 0);
        close(supervisor->status_socket);
    }
}

static void start_program(struct supervisor *supervisor, int *descriptors, int descriptor_count) {
    pid_t program_pid = supervisor->is_reusable ? fork_with_fixed_pid() : fork();
    if (program_pid < 0) {
        dup2(descriptors[FIRST_INHERITED_INDEX], STDERR_FILENO);
        exit_with_error("fork");
    }
    if (program_pid == 0) {
        sigset_t no_signals;
        sigemptyset(&no_signals);
        sigprocmask(SIG_SETMASK, &no_signals, NULL);
        exec_soul(descriptors, descriptor_count);
    }
    setpgid(program_pid, program_pid);
    supervisor->program_pid = program_pid;
    supervisor->status_socket = descriptors[STATUS_INDEX];
    for (int index = descriptor_count - 1; index >= 0; index--) {
        if (index != STATUS_INDEX) {
            close(descriptors[index]);
        }
    }
}

/* Handle one request. Return 0 if the control socket has closed, and 1 otherwise. */
static int handle_request(struct supervisor *supervisor) {
    unsigned char request[REQUEST_SIZE];
    int descriptors[MAX_DESCRIPTOR_COUNT];
    int descriptor_count = receive_request(supervisor->control_socket, request, descriptors);
    if (descriptor_count < 0) {
        return 0;
    }
    if (request[0] == REQUEST_SOCKETS) {
        send_sockets(supervisor->control_socket, request[1]);
    } else if (request[0] == REQUEST_SIGNAL && supervisor->program_pid) {
        kill(supervisor->program_pid, request[1]);
    } else if (request[0] == REQUEST_RUN) {
        start_program(supervisor, descriptors, descriptor_count);
    }
    return 1;
}

static int run_supervisor(int control_socket) {
    sigset_t blocked_signals;
    sigemptyset(&blocked_signals);
    sigaddset(&blocked_signals, SIGCHLD);
    for (int signal_number = 1; signal_number < NSIG; signal_number++) {
        signal(signal_number, SIG_DFL);
    }
    sigprocmask(SIG_SETMASK, &blocked_signals, NULL);
    fcntl(control_socket, F_SETFD, FD_CLOEXEC);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    prctl(PR_SET_DUMPABLE, 0);

    struct supervisor supervisor = {
        .control_socket = control_socket,
        .is_reusable = can_fork_with_fixed_pid(),
        .status_socket = -1,
    };
    int signal_descriptor = signalfd(-1, &blocked_signals, SFD_CLOEXEC);
    enum { CONTROL_EVENT, SIGNAL_EVENT, EVENT_COUNT };
    struct pollfd events[EVENT_COUNT] = {
        [CONTROL_EVENT] = {.fd = control_socket, .events = POLLIN},
        [SIGNAL_EVENT] = {.fd = signal_descriptor, .events = POLLIN},
    };
    send_message(control_socket, supervisor.is_reusable ? "reusable" : "single-use", NULL, 0);
    while (poll(events, EVENT_COUNT, -1) > 0) {
        struct signalfd_siginfo signal_info;
        if (events[SIGNAL_EVENT].revents && read(signal_descriptor, &signal_info, sizeof signal_info) > 0) {
            reap_children(&supervisor);
        }
        if (events[CONTROL_EVENT].revents && !handle_request(&supervisor)) {
            break;
        }
    }
    if (supervisor.program_pid) {
        kill_descendants(supervisor.program_pid);
    }
    return 0;
}

int main(int argc, char **argv) {
    if (argc <= 2) {
        return run_self_test();
    }
    landlock_abi = atoi(argv[1]);
    path_rules = argv + 2;
    char **subcommand = path_rules;
    while (is_path_rule(*subcommand)) {
        subcommand++;
    }
    if (strcmp(subcommand[0], "tool") == 0) {
        exec_tool(subcommand + 1);
    }
    return run_supervisor(atoi(subcommand[1]));
}
