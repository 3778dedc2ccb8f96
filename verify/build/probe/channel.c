/* The probe's channel to the gate: events go out, and commands to skip time or dump the store come in.
 * runner/tap.py is the other end.
 *
 * Invariants:
 * - An event is five 64-bit integers (kind, real monotonic time, virtual wall time, frame count, size of the texts),
 *   then the stack frames as 64-bit offsets from gate_start, then the texts, each terminated by a NUL.
 * - A command is one letter and its arguments, terminated by a NUL. The gate sends the next command only after the
 *   reply to this one.
 * - Emitting an event preserves errno, and the probe's threads block every signal.
 * - The soul's calls of close, close_range and closefrom leave the channel and the clock's descriptor open. */

/* tap.c and build/instrument.py emit the other kinds. */
enum {
    EVENT_REPLY = '.',
    EVENT_ACTIVE_CALL = 'A',
    EVENT_DUMP_STARTED = 'B',
    EVENT_ENVIRONMENT_READ = 'E',
    EVENT_DETACHED = 'K',
    EVENT_COMPARISON = 'M',
    EVENT_COMMAND_NOT_FOUND = 'P',
    EVENT_CALL_SITES = 'V',
    EVENT_EXIT_DUMP_WRITTEN = 'X',
};

enum {
    COMMAND_GET_ACTIVE_CALL = 'A',
    COMMAND_SET_WALL_CLOCK_STEP = 'C',
    COMMAND_DUMP_STORE = 'D',
    COMMAND_TRACE_COMPARISONS = 'L',
    COMMAND_MOVE_WALL_CLOCK = 'M',
    COMMAND_SET_WALL_CLOCK = 'R',
    COMMAND_GET_SOCKET_TIMEOUT = 'S',
    COMMAND_SKIP_TIME = 'T',
};

enum { MAX_FRAME_COUNT = 64, MAX_TEXT_COUNT = 4 };
enum { MAX_COMMAND_BYTES = 4200 }; /* a letter and a path */
enum { INT64_TEXT_BYTES = 24 };
enum { MIN_CHANNEL_FD = 900 }; /* above the numbers at which a soul puts its own files */

static int channel_fd = -1;
static char *exit_dump_path;
static pthread_mutex_t channel_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
void gate_save(const char *path);
void gate_start(void);

/* Use one system call if the data fits, since a forked child writes to the same channel without the lock. */
static void send_iovecs(struct iovec *iov, size_t iov_count) {
    while (iov_count) {
        struct msghdr message = {.msg_iov = iov, .msg_iovlen = iov_count};
        ssize_t sent_size = syscall(SYS_sendmsg, channel_fd, &message, MSG_NOSIGNAL);
        if (sent_size < 0 && errno != EINTR) return;
        while (iov_count && sent_size >= (ssize_t)iov->iov_len) {
            sent_size -= iov->iov_len;
            iov++;
            iov_count--;
        }
        if (iov_count && sent_size > 0) {
            *iov = (struct iovec){(char *)iov->iov_base + sent_size, iov->iov_len - sent_size};
        }
    }
}

void gate_emit(char kind, int text_count, const char *const *texts) {
    int saved_errno = errno;
    void *stack[MAX_FRAME_COUNT];
    int64_t offsets[MAX_FRAME_COUNT];
    int frame_count = __backtrace(stack, MAX_FRAME_COUNT);
    for (int i = 0; i < frame_count; i++) offsets[i] = (intptr_t)stack[i] - (intptr_t)gate_start;
    int64_t header[] = {kind, gate_real_time(CLOCK_MONOTONIC), gate_soul_time(CLOCK_REALTIME), frame_count, 0};
    struct iovec iov[2 + MAX_TEXT_COUNT] = {{header, sizeof header}, {offsets, frame_count * sizeof *offsets}};
    for (int i = 0; i < text_count; i++) {
        iov[2 + i] = (struct iovec){(void *)texts[i], strlen(texts[i]) + 1};
        header[4] += iov[2 + i].iov_len;
    }
    if (!is_forked_child) pthread_mutex_lock(&channel_lock);
    send_iovecs(iov, 2 + text_count);
    if (!is_forked_child) pthread_mutex_unlock(&channel_lock);
    errno = saved_errno;
}

static _Atomic int remaining_trace_event_count;

/* Report the entry to or return from a builtin, so that an injected fault can be attributed to the soul's functions. */
void gate_trace_call(char kind, const char *builtin) {
    if (remaining_trace_event_count > 0) {
        remaining_trace_event_count--;
        gate_emit(kind, 1, &builtin);
    }
}

/* A hash table, with linear probing, of each call site of a builtin and the seconds that had been skipped at its first
 * call. trials/tick_coverage.py uses it. */
enum { CALL_SITE_SLOT_COUNT = 4093, MAX_PROBED_SLOT_COUNT = 16, MAX_CALL_SITE_TEXT_BYTES = 36 };
static struct {
    _Atomic intptr_t offset; /* from gate_start; 0 in a free slot */
    _Atomic int skipped_seconds;
    _Atomic int is_unreported;
} call_sites[CALL_SITE_SLOT_COUNT];

/* Record the call site `caller`, if it is new. */
void gate_record_call_site(void *caller) {
    intptr_t offset = (intptr_t)caller - (intptr_t)gate_start;
    unsigned slot = (uintptr_t)offset % CALL_SITE_SLOT_COUNT;
    for (unsigned attempt = 0; attempt < MAX_PROBED_SLOT_COUNT; attempt++) {
        if (call_sites[slot].offset == offset) return;
        if (!call_sites[slot].offset &&
            atomic_compare_exchange_strong(&call_sites[slot].offset, &(intptr_t){0}, offset)) {
            call_sites[slot].skipped_seconds =
                (gate_soul_time(CLOCK_MONOTONIC) - gate_real_time(CLOCK_MONOTONIC)) / SECOND;
            call_sites[slot].is_unreported = 1;
            return;
        }
        slot = (slot + 1) % CALL_SITE_SLOT_COUNT;
    }
}

static void emit_new_call_sites(void) {
    static char text[CALL_SITE_SLOT_COUNT * MAX_CALL_SITE_TEXT_BYTES];
    char *end = text;
    for (int slot = 0; slot < CALL_SITE_SLOT_COUNT; slot++) {
        if (!call_sites[slot].is_unreported) continue;
        call_sites[slot].is_unreported = 0;
        end += sprintf(end, "%ld %d ", call_sites[slot].offset, call_sites[slot].skipped_seconds);
    }
    if (end > text) gate_emit(EVENT_CALL_SITES, 1, (const char *[]){text});
}

/* The calls of store builtins that have not returned, so that a hang can be attributed to one. */
enum { MAX_ACTIVE_CALL_COUNT = 64 };
static struct {
    _Atomic int64_t started_at; /* 0 in a free slot */
    const char *_Atomic name;
} active_calls[MAX_ACTIVE_CALL_COUNT];

/* Return the slot to pass to gate_leave_call, or -1 if none is free. */
int gate_enter_call(const char *name) {
    int64_t started_at = gate_real_time(CLOCK_MONOTONIC);
    for (int slot = 0; slot < MAX_ACTIVE_CALL_COUNT; slot++) {
        if (!atomic_compare_exchange_strong(&active_calls[slot].started_at, &(int64_t){0}, started_at)) continue;
        active_calls[slot].name = name;
        return slot;
    }
    return -1;
}

void gate_leave_call(int *slot) {
    if (*slot < 0) return;
    active_calls[*slot].name = NULL;
    active_calls[*slot].started_at = 0;
}

static void emit_oldest_active_call(void) {
    const char *oldest_name = "";
    int64_t oldest_start = INT64_MAX;
    char start_text[INT64_TEXT_BYTES];
    for (int slot = 0; slot < MAX_ACTIVE_CALL_COUNT; slot++) {
        const char *name = active_calls[slot].name;
        int64_t started_at = active_calls[slot].started_at;
        if (name && started_at && started_at < oldest_start) {
            oldest_name = name;
            oldest_start = started_at;
        }
    }
    snprintf(start_text, sizeof start_text, "%ld", oldest_start);
    gate_emit(EVENT_ACTIVE_CALL, 2, (const char *[]){oldest_name, start_text});
}

/* The gate is told when the dump starts: a node that another thread creates after that need not be in it. */
static void write_store_dump(const char *path) {
    gate_emit(EVENT_DUMP_STARTED, 0, NULL);
    gate_save(path);
}

/* Comparison tracing: the strings that the soul compares a request with reveal its routes and fields.
 * Every synthetic value contains SYNTHETIC_VALUE_PREFIX, which contract/values.py also defines. */
#define SYNTHETIC_VALUE_PREFIX "probe7"
#define SYNTHETIC_PATH_PREFIX SYNTHETIC_VALUE_PREFIX "p"
enum { MIN_POINTER_VALUE = 65536, MAX_TRACED_STRING_BYTES = 4096 };
int gate_is_tracing_comparisons; /* nonzero while comparisons are traced */

/* Return `value` as a string, or "" if it is a small number, an unmapped address or too long. */
static const char *get_traced_string(long long value) {
    unsigned char residency;
    if (value < MIN_POINTER_VALUE || syscall(SYS_mincore, value & -sysconf(_SC_PAGESIZE), 1, &residency)) return "";
    return strnlen((const char *)value, MAX_TRACED_STRING_BYTES) < MAX_TRACED_STRING_BYTES ? (const char *)value : "";
}

/* Report a call of `builtin` if one of its first two arguments contains a synthetic value. */
void gate_trace_comparison(const char *builtin, long long first_argument, long long second_argument) {
    int saved_errno = errno;
    const char *subject = get_traced_string(first_argument);
    const char *operand = get_traced_string(second_argument);
    if (!strstr(subject, SYNTHETIC_VALUE_PREFIX)) {
        const char *first_string = subject;
        subject = operand;
        operand = first_string;
    }
    /* A router compares every request with every route. That is informative only for a synthetic path. */
    if (strstr(subject, SYNTHETIC_VALUE_PREFIX) && (strstr(subject, SYNTHETIC_PATH_PREFIX) || !strchr(operand, '/'))) {
        int is_constant = dladdr && dladdr(operand, &(Dl_info){0});
        gate_emit(EVENT_COMPARISON, 4, (const char *[]){builtin, subject, operand, is_constant ? "1" : ""});
    }
    errno = saved_errno;
}

/* Execute `command`, and reply with four numbers. */
static void execute_probe_command(const char *command) {
    long long args[4] = {0};
    int64_t reply[4] = {0};
    char reply_text[4 * INT64_TEXT_BYTES];
    sscanf(command, "%*c%lld %lld %lld %lld", &args[0], &args[1], &args[2], &args[3]);
    switch (command[0]) {
    case COMMAND_SKIP_TIME:
        gate_skip(args[0], args[1], args[2], args[3], reply);
        break;
    case COMMAND_MOVE_WALL_CLOCK:
        gate_step_wall_clock(args[0]);
        break;
    case COMMAND_SET_WALL_CLOCK_STEP:
        gate_set_wall_clock_step(args[0]);
        break;
    case COMMAND_GET_SOCKET_TIMEOUT:
        reply[0] = gate_socket_timeout(args[0], args[1] ? SO_SNDTIMEO : SO_RCVTIMEO);
        break;
    case COMMAND_TRACE_COMPARISONS:
        gate_is_tracing_comparisons = args[0];
        break;
    case COMMAND_SET_WALL_CLOCK:
        gate_set_time(args[0]);
        break;
    case COMMAND_GET_ACTIVE_CALL:
        emit_oldest_active_call();
        break;
    case COMMAND_DUMP_STORE:
        emit_oldest_active_call();
        write_store_dump(command + 1);
        emit_new_call_sites();
        break;
    }
    snprintf(reply_text, sizeof reply_text, "%ld %ld %ld %ld", reply[0], reply[1], reply[2], reply[3]);
    gate_emit(EVENT_REPLY, 1, (const char *[]){reply_text});
}

static _Atomic int is_command_thread_running;

static void *serve_probe_commands(void *unused) {
    char command[MAX_COMMAND_BYTES];
    is_command_thread_running = 1;
    syscall(SYS_prctl, PR_SET_NAME, "gate-probe"); /* so that the gate does not take this wait for the soul's */
    long length = 0;
    for (;;) {
        long read_size = syscall(SYS_read, channel_fd, command + length, sizeof command - length);
        if (read_size <= 0) return unused;
        length += read_size;
        if (command[length - 1] == '\0') {
            execute_probe_command(command);
            length = 0;
        }
    }
}

/* Start a thread with every signal blocked. */
static pthread_t start_probe_thread(void *(*routine)(void *)) {
    pthread_t thread;
    sigset_t all_signals;
    sigset_t saved_mask;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &saved_mask);
    pthread_create(&thread, NULL, routine, NULL);
    pthread_sigmask(SIG_SETMASK, &saved_mask, NULL);
    return thread;
}

static void *write_exit_dump(void *unused) {
    write_store_dump(exit_dump_path);
    gate_emit(EVENT_EXIT_DUMP_WRITTEN, 0, NULL);
    return unused;
}

static _Atomic int has_forked;
static _Atomic int has_accepted_connection;

/* Report that the soul continues in another process than the probed one. */
static void emit_detach(const char *detach_kind) { gate_emit(EVENT_DETACHED, 1, &detach_kind); }

/* If a forked child accepts a connection that its parent never did, the parent is a supervisor. */
static void detect_supervisor(void) {
    if (!atomic_exchange(&has_accepted_connection, 1) && is_forked_child) emit_detach("supervisor");
}

/* In memory that all forked processes share: one of them exited and left a child running, as in a double fork. */
static _Atomic int *has_orphan;

static int has_child_process(void) {
    siginfo_t child_info = {0};
    return !syscall(SYS_waitid, P_ALL, 0, &child_info, WEXITED | WNOHANG | WNOWAIT, NULL);
}

/* A parent that exits before it has accepted a connection, and leaves a descendant running, is daemonizing. */
static void detect_daemon(void) {
    if (!has_forked || has_accepted_connection) return;
    if (is_forked_child) {
        if (has_child_process()) *has_orphan = 1;
    } else if (*has_orphan || has_child_process()) {
        emit_detach("daemon");
    }
}

DECLARE_REAL(daemon);

int __wrap_daemon(int nochdir, int noclose) {
    emit_detach("daemon");
    return __real_daemon(nochdir, noclose);
}

/* The exit dump may take one minute in all. */
#define EXIT_DUMP_POLL_INTERVAL_NS (SECOND / 2)
enum { MAX_EXIT_DUMP_POLL_COUNT = 120 };

/* Dump the store on another thread, and wait only while that thread uses CPU time: the exiting thread may hold the
 * store's lock. */
static void dump_at_exit(void) {
    static atomic_flag is_started = ATOMIC_FLAG_INIT;
    if (is_forked_child || !exit_dump_path || atomic_flag_test_and_set(&is_started)) return;
    pthread_t dump_thread = start_probe_thread(write_exit_dump);
    int64_t previous_cpu_time = -1;
    for (int i = 0; i < MAX_EXIT_DUMP_POLL_COUNT; i++) {
        clockid_t cpu_clock;
        if (!gate_join_within(dump_thread, EXIT_DUMP_POLL_INTERVAL_NS)) return;
        if (pthread_getcpuclockid(dump_thread, &cpu_clock)) return;
        if (previous_cpu_time == gate_real_time(cpu_clock)) return;
        previous_cpu_time = gate_real_time(cpu_clock);
    }
}

static void dump_if_fatal(int signal_number) {
    struct sigaction action;
    if (signal_number != SIGTERM) return;
    if (!__sigaction(signal_number, NULL, &action) && action.sa_handler == SIG_DFL) dump_at_exit();
}

static void handle_soul_exit(int status, void *unused) {
    if (!status) detect_daemon();
    dump_at_exit();
}

DECLARE_REAL(_exit);
DECLARE_REAL(raise);
DECLARE_REAL(kill);

void __wrap__exit(int status) {
    handle_soul_exit(status, NULL);
    __real__exit(status);
}

void __wrap__Exit(int status) { __wrap__exit(status); }

int __wrap_raise(int signal_number) {
    dump_if_fatal(signal_number);
    return __real_raise(signal_number);
}

int __wrap_kill(pid_t pid, int signal_number) {
    if (pid == syscall(SYS_getpid)) dump_if_fatal(signal_number);
    return __real_kill(pid, signal_number);
}

/* A daemon closes every descriptor that it did not open. The channel's and the clock's must stay open. */
static int is_protected_fd(int fd) { return fd == channel_fd || fd == gate_shared_descriptor(); }

DECLARE_REAL(close);

int __wrap_close(int fd) {
    if (is_protected_fd(fd)) {
        errno = EBADF;
        return -1;
    }
    return __real_close(fd);
}

int __wrap_close_range(unsigned first_fd, unsigned last_fd, int flags) {
    for (unsigned fd = first_fd; fd <= last_fd && (fd <= (unsigned)channel_fd || fd <= MIN_CHANNEL_FD); fd++) {
        if (!is_protected_fd(fd)) continue;
        if (first_fd < fd && syscall(SYS_close_range, first_fd, fd - 1, flags)) return -1;
        first_fd = fd + 1;
        if (first_fd > last_fd) return 0;
    }
    return syscall(SYS_close_range, first_fd, last_fd, flags);
}

void __wrap_closefrom(int first_fd) { __wrap_close_range(first_fd, ~0U, 0); }

DECLARE_REAL(getenv);
enum { REPORTED_NAME_SLOT_COUNT = 256 };

/* Report each name once, hash collisions aside: a runtime may read EG_DIAG in its innermost loop. */
char *__wrap_getenv(const char *name) {
    static _Atomic uint32_t reported_hashes[REPORTED_NAME_SLOT_COUNT];
    uint32_t hash = 5381; /* djb2 */
    for (const char *cursor = name; *cursor; cursor++) hash = hash * 33 + *cursor;
    if (channel_fd >= 0 && atomic_exchange(&reported_hashes[hash % REPORTED_NAME_SLOT_COUNT], hash) != hash) {
        gate_emit(EVENT_ENVIRONMENT_READ, 1, &name);
    }
    return __real_getenv(name);
}

enum { SHELL_STATUS_NOT_FOUND = 127 };

/* Return `wait_status`. */
static int report_if_not_found(const char *command, int wait_status) {
    if (command && WIFEXITED(wait_status) && WEXITSTATUS(wait_status) == SHELL_STATUS_NOT_FOUND) {
        gate_emit(EVENT_COMMAND_NOT_FOUND, 1, &command);
    }
    return wait_status;
}

static __thread char last_popen_command[256];
DECLARE_REAL(system);
DECLARE_REAL(popen);
DECLARE_REAL(pclose);

int __wrap_system(const char *command) { return report_if_not_found(command, __real_system(command)); }

int __wrap_pclose(FILE *stream) { return report_if_not_found(last_popen_command, __real_pclose(stream)); }

FILE *__wrap_popen(const char *command, const char *mode) {
    snprintf(last_popen_command, sizeof last_popen_command, "%s", command);
    return __real_popen(command, mode);
}

static void mark_fork_in_parent(void) { has_forked = 1; }

static void mark_fork_in_child(void) { is_forked_child = 1; }

/* Open the channel, set the wall clock, and undo the process settings that Python made for itself.
 * GATE_PROBE is "FD WALL_TIME_NS KEEP_LC_CTYPE [TRACE_EVENT_COUNT]". */
void gate_start(void) {
    int inherited_fd;
    int keep_locale;
    int trace_event_count = 0;
    long long wall_time;
    const char *settings = __real_getenv("GATE_PROBE");
    if (sscanf(settings, "%d %lld %d %d", &inherited_fd, &wall_time, &keep_locale, &trace_event_count) < 3) abort();
    remaining_trace_event_count = trace_event_count;
    unsetenv("GATE_PROBE");
    if (!keep_locale) unsetenv("LC_CTYPE");
    setlocale(LC_ALL, "C");
    const struct sigaction default_action = {.sa_handler = SIG_DFL};
    __sigaction(SIGPIPE, &default_action, NULL);
    __sigaction(SIGXFSZ, &default_action, NULL);
    __sigaction(SIGINT, &default_action, NULL);
    setvbuf(stdout, NULL, _IOLBF, 0);
    channel_fd = syscall(SYS_fcntl, inherited_fd, F_DUPFD_CLOEXEC, MIN_CHANNEL_FD);
    if (channel_fd >= 0) {
        syscall(SYS_close, inherited_fd);
    } else {
        channel_fd = inherited_fd;
        syscall(SYS_fcntl, channel_fd, F_SETFD, FD_CLOEXEC);
    }
    has_orphan = (void *)syscall(
        SYS_mmap, NULL, sizeof *has_orphan, (long)(PROT_READ | PROT_WRITE), (long)(MAP_SHARED | MAP_ANONYMOUS), -1L, 0L
    );
    if (has_orphan == MAP_FAILED) abort();
    pthread_atfork(NULL, mark_fork_in_parent, mark_fork_in_child);
    gate_on_accept(detect_supervisor);
    gate_set_time(wall_time);
    gate_emit(EVENT_REPLY, 0, NULL);
}

/* For runner/cffi_worker.py, which calls builtins and does not run the soul. */
void gate_start_script(void) {
    gate_start();
    start_probe_thread(serve_probe_commands);
}

int __real_main(int argc, char **argv, char **environment);

/* The only argument is the path to which the store is dumped if the soul exits. */
int __wrap_main(int argc, char **argv) {
    gate_start();
    exit_dump_path = strdup(argv[argc - 1]);
    argv[1] = NULL;
    on_exit(handle_soul_exit, NULL);
    start_probe_thread(serve_probe_commands);
    /* A sanitizer holds a lock while a thread starts, and a fork would inherit it. */
    while (!is_command_thread_running) syscall(SYS_sched_yield);
    exit(__real_main(1, argv, environ));
}
