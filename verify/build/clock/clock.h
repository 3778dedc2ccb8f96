/* The virtual clock: a library that is preloaded into an instrumented program and its children.
 * Its files are compiled as one translation unit, in the order that build/clock_library.py gives.
 *
 * Invariants:
 * - Virtual time is real time plus `skipped_ns`, which never decreases. Times and durations are in nanoseconds.
 * - All of a soul's processes map one ClockState. Its waiters and counters change only with its lock held.
 * - The library never calls a hooked name, or one that a soul might give to a function of its own, such as `send`.
 *   It uses NEXT or RAW_SYSCALL.
 * - A timeout that follows the virtual clock reaches the kernel as a MarkedTimeout. */
#undef _FORTIFY_SOURCE
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/timerfd.h>
#include <sys/times.h>
#include <threads.h>
#include <time.h>
#include <unistd.h>

#define SECOND 1000000000LL
#define MILLISECOND 1000000LL
#define MICROSECOND 1000LL
#define NEVER (INT64_MAX / 2) /* half the range, so that adding a clock reading does not overflow */
#define KERNEL_SIGSET_BYTES (_NSIG / 8)
#define MIN(a, b) \
    ({ \
        int64_t min_left = (a); \
        int64_t min_right = (b); \
        min_left < min_right ? min_left : min_right; \
    })
#define THREAD_LOCAL __thread __attribute__((tls_model("initial-exec")))

/* HOOK defines hook_NAME, exported as NAME, which interposes on libc's function. NEXT(NAME) is libc's function. */
#define HOOK(type, name, ...) \
    type hook_##name(__VA_ARGS__) __asm__(#name); \
    type hook_##name(__VA_ARGS__)
#define RESOLVE_ONCE(name, lookup) \
    ({ \
        static void *_Atomic cached_address; \
        if (!cached_address) cached_address = (lookup); \
        (__typeof__(&hook_##name))(void *)cached_address; \
    })
#define NEXT(name) RESOLVE_ONCE(name, dlsym(RTLD_NEXT, #name))
/* Before glibc 2.36, dlsym returned the oldest version of a function. */
#define NEXT_VERSIONED(version, name) RESOLVE_ONCE(name, dlvsym(RTLD_NEXT, #name, version) ?: dlsym(RTLD_NEXT, #name))
/* Make a system call through libc's `syscall`, not its hook. Omitted arguments are 0. */
#define RAW_SYSCALL(...) invoke_syscall((long[7]){__VA_ARGS__})

long hook_syscall(long number, long, long, long, long, long, long) __asm__("syscall");

static long invoke_syscall(const long *args) {
    return NEXT(syscall)(args[0], args[1], args[2], args[3], args[4], args[5], args[6]);
}

enum { MAX_WAITER_COUNT = 2048, MAX_WATCHED_FD_COUNT = 8 };

/* One blocked thread, or the earliest of a process's kernel timers. */
typedef struct {
    int pid;                    /* 0 in a free slot */
    int64_t deadline;           /* on the virtual monotonic clock */
    int follows_wall_clock;     /* the deadline moves when the wall clock is stepped */
    int waits_on_peer;          /* it polls an outbound connection */
    int64_t peer_written_at;    /* the real time at which its process last wrote to a peer */
    int64_t first_due_at;       /* the real time at which it was first found due */
    int first_due_round;        /* 0 until it is found due */
    int is_waker_notified;      /* the waker threads have been told that it is due */
    int signaled_round;         /* the round in which `sync_object` was signaled for it, or 0 */
    int resignal_count;         /* nonzero once gate_skip has repeated that signal */
    int is_timer;               /* it stands for kernel timers, not for a thread */
    int64_t applied_skipped_ns; /* the value of `skipped_ns` when those timers were last shortened */
    /* The remaining fields are valid only in the process `pid`. */
    int wake_fd; /* an eventfd that ends the wait, or -1 */
    int is_condition;
    int watched_fd_count;
    void *sync_object;
    struct pollfd watched_fds[MAX_WATCHED_FD_COUNT];
} Waiter;

typedef struct {
    uint64_t marker; /* CLOCK_MARKER, or 0 in a process that runs in real time */
    pthread_mutex_t lock;
    _Atomic int64_t skipped_ns;
    _Atomic int64_t wall_clock_offset;
    _Atomic int64_t frozen_wall_time;  /* 0 unless the wall clock is frozen */
    _Atomic int64_t wall_clock_step;   /* 0 unless the wall clock follows skipped time in steps */
    _Atomic int64_t step_origin;       /* the value of `skipped_ns` from which those steps are counted */
    _Atomic int64_t skip_target;       /* 0 while no time may be skipped */
    int64_t min_skip_ns;
    int64_t idle_observed_at;          /* the real time at which the gate last saw every thread idle */
    int64_t skip_count;                /* in this round */
    int64_t max_skip_count;
    int64_t longest_skip_ns;
    int round;
    int busy_thread_count;
    int has_coalesced_ticks;           /* a skip of this round was lengthened to `min_skip_ns` */
    int waiter_slot_count;             /* one more than the index of the last slot in use */
    _Atomic int round_end_futex;
    _Atomic int waker_futex;
    Waiter waiters[MAX_WAITER_COUNT];
} ClockState;

static ClockState unshared_state;
static ClockState *state = &unshared_state;
static int current_pid;

#define FOR_EACH_WAITER(waiter) \
    for (Waiter *waiter = state->waiters; waiter < state->waiters + state->waiter_slot_count; waiter++) \
        if (waiter->pid)

/* The marker after a timeout tells runner/real_time_waits.py that the wait follows the virtual clock. */
#define CLOCK_MARKER 0x6b636f6c63746167ULL

typedef struct {
    struct timespec time;
    volatile uint64_t marker;
} MarkedTimeout;

static void clear_marker(MarkedTimeout *timeout) { timeout->marker = 0; }

/* Declare a MarkedTimeout whose marker is cleared when it goes out of scope. */
#define MARKED_TIMEOUT(name, ns) \
    __attribute__((cleanup(clear_marker))) MarkedTimeout name = {ns_to_timespec(ns), state->marker}

/* Saturates at NEVER. */
static int64_t timespec_to_ns(struct timespec value) {
    return value.tv_sec > NEVER / SECOND - 1 ? NEVER : value.tv_sec * SECOND + value.tv_nsec;
}

/* A negative `ns` becomes 0. */
static struct timespec ns_to_timespec(int64_t ns) {
    return ns > 0 ? (struct timespec){ns / SECOND, ns % SECOND} : (struct timespec){0};
}

static struct timeval timespec_to_timeval(struct timespec value) {
    return (struct timeval){value.tv_sec, value.tv_nsec / MICROSECOND};
}

static struct timespec timeval_to_timespec(struct timeval value) {
    return (struct timespec){value.tv_sec, value.tv_usec * MICROSECOND};
}

static int is_valid_timespec(const struct timespec *value) {
    return value->tv_sec >= 0 && value->tv_nsec >= 0 && value->tv_nsec < SECOND;
}

static int fail_with_errno(int error) {
    errno = error;
    return -1;
}

static int call_raw_ppoll(struct pollfd *fds, nfds_t fd_count, int64_t timeout_ns, const sigset_t *mask) {
    MARKED_TIMEOUT(timeout, timeout_ns);
    return RAW_SYSCALL(SYS_ppoll, (long)fds, fd_count, (long)&timeout, (long)mask, KERNEL_SIGSET_BYTES);
}

static void notify_futex(_Atomic int *futex) {
    ++*futex;
    RAW_SYSCALL(SYS_futex, (long)futex, FUTEX_WAKE, INT32_MAX);
}

static sigset_t lock_clock(void);
static void unlock_clock(const sigset_t *saved_mask);
static void start_waker_thread(void);
static long handle_futex_syscall(long address, long operation, long value, long timeout, long address2, long bitset);
static Waiter *add_waiter(int64_t deadline);
