/* Attaching threads and processes to the clock.
 *
 * Invariants:
 * - A new thread or process is counted as busy from before it starts until its first wait, so no time is skipped
 *   in between.
 * - A process that exits stays counted, which ends the round: its parent may be about to continue.
 * - A process has at most one waker thread, started before its first wait or timer. */

/* The descriptor of the ClockState. It is inherited across exec, and the probe keeps the soul from closing it. */
enum { SHARED_STATE_FD = 899 };
static atomic_flag is_waker_started = ATOMIC_FLAG_INIT;

/* The sanitizers replace malloc, and cannot serve a thread until it has started. */
void *__libc_malloc(size_t size);
void __libc_free(void *memory);

/* Count a thread or process that is about to start as busy. Return the round in which it is counted. */
static int count_new_thread(void) {
    sigset_t saved_mask = lock_clock();
    int round = state->round;
    state->busy_thread_count++;
    unlock_clock(&saved_mask);
    return round;
}

static void on_thread_exit(void *unused) {
    mark_signaled((void *)pthread_self(), 1); /* the thread that joins this one */
    sigset_t saved_mask = lock_clock();
    mark_thread_idle();
    unlock_clock(&saved_mask);
}

typedef struct {
    void *(*routine)(void *);
    void *argument;
    int round;
} ThreadStart;

static void *run_thread(void *allocated_start) {
    ThreadStart start = *(ThreadStart *)allocated_start;
    __libc_free(allocated_start);
    busy_round = start.round;
    pthread_setspecific(thread_exit_key, &thread_exit_key);
    return start.routine(start.argument);
}

HOOK(int, pthread_create, pthread_t *thread, const pthread_attr_t *attributes, void *(*routine)(void *),
     void *argument) {
    ThreadStart *start = state->marker ? __libc_malloc(sizeof *start) : NULL;
    if (!start) return NEXT(pthread_create)(thread, attributes, routine, argument);
    *start = (ThreadStart){routine, argument, count_new_thread()};
    return NEXT(pthread_create)(thread, attributes, run_thread, start);
}

/* The waker thread: when another process skips time, it wakes this process's waiters and shortens its timers. */
static void *run_waker(void *unused) {
    for (;;) {
        int futex_value = state->waker_futex;
        acquire_mutex();
        wake_due_waiters();
        skip_if_idle(0);
        unlock_clock(NULL);
        RAW_SYSCALL(SYS_futex, (long)&state->waker_futex, FUTEX_WAIT, futex_value);
    }
}

static void start_waker_thread(void) {
    if (!state->marker || atomic_flag_test_and_set(&is_waker_started)) return;
    sigset_t all_signals;
    sigset_t saved_mask;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &saved_mask);
    NEXT(pthread_create)(&(pthread_t){0}, NULL, run_waker, NULL);
    pthread_sigmask(SIG_SETMASK, &saved_mask, NULL);
}

static THREAD_LOCAL int child_busy_round;

static void prepare_fork(void) { child_busy_round = count_new_thread(); }

static void reset_forked_child(void) {
    current_pid = RAW_SYSCALL(SYS_getpid);
    busy_round = child_busy_round;
    timer_count = 0;
    timer_waiter = NULL;
    atomic_flag_clear(&is_waker_started);
}

/* Map anonymous memory if `fd` is negative. Return NULL on failure. */
static ClockState *map_state(int fd) {
    int flags = MAP_SHARED | (fd < 0 ? MAP_ANONYMOUS : 0);
    ClockState *mapping = mmap(NULL, sizeof *mapping, PROT_READ | PROT_WRITE, flags, fd, 0);
    return mapping == MAP_FAILED ? NULL : mapping;
}

static ClockState *create_shared_state(void) {
    int fd = RAW_SYSCALL(SYS_memfd_create, (long)"clock", 0);
    ClockState *new_state = map_state(RAW_SYSCALL(SYS_ftruncate, fd, sizeof *new_state) ? -1 : fd);
    if (!new_state) abort();
    RAW_SYSCALL(SYS_dup3, fd, SHARED_STATE_FD, 0);
    RAW_SYSCALL(SYS_close, fd);
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&new_state->lock, &attributes);
    new_state->marker = CLOCK_MARKER;
    new_state->round = 1;
    return new_state;
}

/* Return NULL if this process inherited no ClockState. */
static ClockState *map_inherited_state(void) {
    uint64_t marker = 0;
    RAW_SYSCALL(SYS_pread64, SHARED_STATE_FD, (long)&marker, sizeof marker, 0);
    return marker == CLOCK_MARKER ? map_state(SHARED_STATE_FD) : NULL;
}

/* A program with neither an inherited state nor a probe runs in real time, and its timeouts have no marker. */
static ClockState *select_state(void) {
    ClockState *inherited_state = map_inherited_state();
    if (inherited_state) return inherited_state;
    return getenv("GATE_PROBE") ? create_shared_state() : &unshared_state;
}

int gate_shared_descriptor(void) { return SHARED_STATE_FD; }

__attribute__((constructor)) static void attach_to_clock(void) {
    int saved_errno = errno;
    current_pid = RAW_SYSCALL(SYS_getpid);
    pthread_key_create(&thread_exit_key, on_thread_exit);
    pthread_atfork(prepare_fork, NULL, reset_forked_child);
    /* Resolve libc's function here, so that dlsym is not called with the lock held. */
    broadcast_condition(&(pthread_cond_t)PTHREAD_COND_INITIALIZER);
    state = select_state();
    sigset_t saved_mask = lock_clock();
    FOR_EACH_WAITER(waiter) {
        if (is_local(waiter)) waiter->pid = 0; /* left over from before an exec */
    }
    mark_thread_busy();
    adopt_timers();
    unlock_clock(&saved_mask);
    if (timer_waiter) start_waker_thread();
    errno = saved_errno;
}
