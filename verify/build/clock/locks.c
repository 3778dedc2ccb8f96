/* Waits for another thread: condition variables, semaphores, locks, joins, futexes and signals.
 *
 * Invariants:
 * - Each wait here is a call of wait_on_object. While it blocks, the thread has a Waiter and is not counted as busy.
 * - A hook that releases a waiter calls mark_signaled first, so no time is skipped before that waiter runs.
 * - A condition variable that is woken before its deadline reports a spurious wakeup, never ETIMEDOUT. */

/* One attempt at a wait, until `limit` on the real monotonic clock. Returns 0 or an error number. */
typedef int WaitAttempt(void *object, void *argument, MarkedTimeout *limit);

int hook_pthread_cond_clockwait(void *, void *, clockid_t, const struct timespec *) __asm__("pthread_cond_clockwait");

static int try_condition(void *condition, void *mutex, MarkedTimeout *limit) {
    return NEXT(pthread_cond_clockwait)(condition, mutex, CLOCK_MONOTONIC, &limit->time);
}

/* Call `attempt` until it ends or `wait` expires. Return 0 or an error number.
 * A condition variable is woken at its deadline. Other objects cannot be, so their waits poll the clock. */
static int wait_on_object(Wait wait, WaitAttempt *attempt, void *object, void *argument) {
    int saved_errno = errno;
    int result;
    int is_condition = attempt == try_condition;
    if (!is_condition) {
        result = attempt(object, argument, &(MarkedTimeout){0});
        if (result != ETIMEDOUT) return result;
    }
    start_waker_thread();
    sigset_t saved_mask = lock_clock();
    Waiter *waiter = begin_wait(wait, NULL, 0);
    if (waiter) {
        waiter->sync_object = object;
        mark_thread_idle();
        waiter->is_condition = is_condition;
    }
    unlock_clock(&saved_mask);
    if (!waiter) return attempt(object, argument, &(MarkedTimeout){ns_to_timespec(wait.deadline - state->skipped_ns)});
    pthread_cleanup_push(end_wait, waiter);
    do {
        int64_t timeout_ns = waiter->deadline - get_monotonic_time();
        if (!is_condition && wait.deadline != NEVER) timeout_ns = MIN(timeout_ns, POLL_INTERVAL_NS);
        MARKED_TIMEOUT(limit, gate_real_time(CLOCK_MONOTONIC) + timeout_ns);
        result = attempt(object, argument, &limit);
    } while (result == ETIMEDOUT && get_monotonic_time() < waiter->deadline && !is_condition);
    if (is_condition && (!result || result == ETIMEDOUT)) {
        result = get_monotonic_time() < waiter->deadline ? 0 : ETIMEDOUT;
    }
    pthread_cleanup_pop(1);
    errno = saved_errno;
    return result;
}

/* Wait on `object` until `deadline` on `clock_id`, or with no timeout if `deadline` is NULL. */
static int wait_until(clockid_t clock_id, const struct timespec *deadline, WaitAttempt *attempt, void *object,
                      void *argument) {
    if (clock_id != CLOCK_REALTIME && clock_id != CLOCK_MONOTONIC) return EINVAL;
    /* libc decides whether an invalid `deadline` is an error: a mutex that is free is locked regardless. */
    if (deadline && (deadline->tv_nsec < 0 || deadline->tv_nsec >= SECOND)) {
        return attempt(object, argument, &(MarkedTimeout){*deadline});
    }
    Wait wait = deadline ? make_absolute_wait(clock_id, deadline) : make_wait_ns(NEVER);
    return wait_on_object(wait, attempt, object, argument);
}

static int to_c11_result(int error) {
    if (!error) return thrd_success;
    return error == ETIMEDOUT ? thrd_timedout : thrd_error;
}

static int to_errno_result(int error) { return error ? fail_with_errno(error) : 0; }

HOOK(int, pthread_cond_clockwait, void *condition, void *mutex, clockid_t clock_id, const struct timespec *deadline) {
    return wait_until(clock_id, deadline, try_condition, condition, mutex);
}

HOOK(int, pthread_cond_timedwait, void *condition, void *mutex, const struct timespec *deadline) {
    return wait_until(infer_clock(deadline), deadline, try_condition, condition, mutex);
}

HOOK(int, pthread_cond_wait, void *condition, void *mutex) {
    return wait_until(CLOCK_REALTIME, NULL, try_condition, condition, mutex);
}

HOOK(int, pthread_cond_broadcast, pthread_cond_t *condition) {
    mark_signaled(condition, MAX_WAITER_COUNT);
    return broadcast_condition(condition);
}

HOOK(int, pthread_cond_signal, void *condition) {
    mark_signaled(condition, 1);
    return NEXT_VERSIONED("GLIBC_2.3.2", pthread_cond_signal)(condition);
}

HOOK(int, cnd_timedwait, void *condition, void *mutex, const struct timespec *deadline) {
    return to_c11_result(wait_until(CLOCK_REALTIME, deadline, try_condition, condition, mutex));
}

HOOK(int, cnd_wait, void *condition, void *mutex) { return to_c11_result(hook_pthread_cond_wait(condition, mutex)); }

HOOK(int, cnd_signal, void *condition) { return to_c11_result(hook_pthread_cond_signal(condition)); }

HOOK(int, cnd_broadcast, void *condition) { return to_c11_result(hook_pthread_cond_broadcast(condition)); }

int hook_sem_clockwait(void *, clockid_t, const struct timespec *) __asm__("sem_clockwait");

static int try_semaphore(void *semaphore, void *unused, MarkedTimeout *limit) {
    return NEXT(sem_clockwait)(semaphore, CLOCK_MONOTONIC, &limit->time) ? errno : 0;
}

HOOK(int, sem_clockwait, void *semaphore, clockid_t clock_id, const struct timespec *deadline) {
    return to_errno_result(wait_until(clock_id, deadline, try_semaphore, semaphore, NULL));
}

HOOK(int, sem_timedwait, void *semaphore, const struct timespec *deadline) {
    return hook_sem_clockwait(semaphore, CLOCK_REALTIME, deadline);
}

/* Safe in a signal handler, since a thread blocks signals while it holds the clock's lock. */
HOOK(int, sem_post, void *semaphore) {
    mark_signaled(semaphore, 1);
    return NEXT(sem_post)(semaphore);
}

int hook_sem_wait(void *) __asm__("sem_wait");

/* Wait with no timeout, since only then does the kernel restart the wait after a signal. */
static int try_semaphore_untimed(void *semaphore, void *unused, MarkedTimeout *limit) {
    if (timespec_to_ns(limit->time)) return NEXT(sem_wait)(semaphore) ? errno : 0;
    return sem_trywait(semaphore) ? ETIMEDOUT : 0;
}

HOOK(int, sem_wait, void *semaphore) {
    return to_errno_result(wait_until(CLOCK_REALTIME, NULL, try_semaphore_untimed, semaphore, NULL));
}

#define LOCK_HOOKS(clock_function, timed_function) \
    int hook_##clock_function(void *, clockid_t, const struct timespec *) __asm__(#clock_function); \
    static int try_##clock_function(void *lock, void *unused, MarkedTimeout *limit) { \
        return NEXT(clock_function)(lock, CLOCK_MONOTONIC, &limit->time); \
    } \
    HOOK(int, clock_function, void *lock, clockid_t clock_id, const struct timespec *deadline) { \
        return wait_until(clock_id, deadline, try_##clock_function, lock, NULL); \
    } \
    HOOK(int, timed_function, void *lock, const struct timespec *deadline) { \
        return hook_##clock_function(lock, CLOCK_REALTIME, deadline); \
    }

LOCK_HOOKS(pthread_mutex_clocklock, pthread_mutex_timedlock)
LOCK_HOOKS(pthread_rwlock_clockrdlock, pthread_rwlock_timedrdlock)
LOCK_HOOKS(pthread_rwlock_clockwrlock, pthread_rwlock_timedwrlock)

HOOK(int, mtx_timedlock, void *lock, const struct timespec *deadline) {
    return to_c11_result(hook_pthread_mutex_timedlock(lock, deadline));
}

int hook_pthread_clockjoin_np(void *, void *, clockid_t, const struct timespec *) __asm__("pthread_clockjoin_np");

static int try_join(void *thread, void *result, MarkedTimeout *limit) {
    return NEXT(pthread_clockjoin_np)(thread, result, CLOCK_MONOTONIC, &limit->time);
}

HOOK(int, pthread_clockjoin_np, void *thread, void *result, clockid_t clock_id, const struct timespec *deadline) {
    return wait_until(clock_id, deadline, try_join, thread, result);
}

HOOK(int, pthread_timedjoin_np, void *thread, void *result, const struct timespec *deadline) {
    return wait_until(CLOCK_REALTIME, deadline, try_join, thread, result);
}

HOOK(int, pthread_join, void *thread, void *result) {
    return wait_until(CLOCK_REALTIME, NULL, try_join, thread, result);
}

/* Join `thread` with a timeout in real time. For the probe, which must not follow the virtual clock. */
int gate_join_within(pthread_t thread, int64_t timeout_ns) {
    MARKED_TIMEOUT(limit, gate_real_time(CLOCK_MONOTONIC) + timeout_ns);
    return try_join((void *)thread, NULL, &limit);
}

typedef struct {
    long operation;
    long expected_value;
    long bitset;
} FutexWait;

static int try_futex(void *address, void *argument, MarkedTimeout *limit) {
    FutexWait *request = argument;
    long result = RAW_SYSCALL(SYS_futex, (long)address, request->operation, request->expected_value, (long)limit, 0,
                              request->bitset);
    return result ? errno : 0;
}

/* GLib and Rust implement their condition variables with syscall(SYS_futex). */
static long handle_futex_syscall(long address, long operation, long value, long timeout, long address2, long bitset) {
    int command = operation & FUTEX_CMD_MASK;
    int is_absolute = command == FUTEX_WAIT_BITSET;
    const struct timespec *timeout_spec = (void *)timeout;
    if (command == FUTEX_WAKE) mark_signaled((void *)address, value);
    if (!(command == FUTEX_WAIT || is_absolute) || !timeout_spec || !is_valid_timespec(timeout_spec)) {
        return RAW_SYSCALL(SYS_futex, address, operation, value, timeout, address2, bitset);
    }
    FutexWait request = {
        .operation = FUTEX_WAIT_BITSET | (operation & FUTEX_PRIVATE_FLAG),
        .expected_value = value,
        .bitset = is_absolute ? bitset : FUTEX_BITSET_MATCH_ANY,
    };
    Wait wait;
    if (is_absolute) {
        wait = make_absolute_wait(operation & FUTEX_CLOCK_REALTIME ? CLOCK_REALTIME : CLOCK_MONOTONIC, timeout_spec);
    } else {
        wait = make_relative_wait(timeout_spec);
    }
    return to_errno_result(wait_on_object(wait, try_futex, (void *)address, &request));
}

int hook_sigtimedwait(void *, siginfo_t *, const struct timespec *) __asm__("sigtimedwait");

static int try_signal(void *signal_set, void *info, MarkedTimeout *limit) {
    MARKED_TIMEOUT(timeout, timespec_to_ns(limit->time) - gate_real_time(CLOCK_MONOTONIC));
    if (NEXT(sigtimedwait)(signal_set, info, &timeout.time) > 0) return 0;
    return errno == EAGAIN ? ETIMEDOUT : errno;
}

HOOK(int, sigtimedwait, void *signal_set, siginfo_t *info, const struct timespec *timeout) {
    if (!timeout || !is_valid_timespec(timeout)) return NEXT(sigtimedwait)(signal_set, info, timeout);
    siginfo_t local_info;
    if (!info) info = &local_info;
    int error = wait_on_object(make_relative_wait(timeout), try_signal, signal_set, info);
    if (error) return fail_with_errno(error == ETIMEDOUT ? EAGAIN : error);
    return info->si_signo;
}
