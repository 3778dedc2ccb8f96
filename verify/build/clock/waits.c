/* Sleeps, and waits on file descriptors.
 *
 * Invariants:
 * - Each wait here is a call of wait_for_fds. While it blocks, the thread has a Waiter and is not counted as busy.
 * - The Waiter is removed when the wait returns or the thread is cancelled.
 * - A hook returns the values and sets the errno that libc's function would. libc reports most invalid arguments. */

typedef struct {
    int64_t deadline; /* on the virtual monotonic clock */
    int follows_wall_clock;
    int is_epoll;
} Wait;

static Wait make_wait_ns(int64_t duration) { return (Wait){get_deadline_after(duration)}; }

/* A negative `timeout_ms` never expires. */
static Wait make_wait_ms(int timeout_ms) { return make_wait_ns(timeout_ms < 0 ? NEVER : timeout_ms * MILLISECOND); }

/* A NULL `timeout` never expires. */
static Wait make_relative_wait(const struct timespec *timeout) {
    return make_wait_ns(timeout ? timespec_to_ns(*timeout) : NEVER);
}

static Wait make_absolute_wait(clockid_t clock_id, const struct timespec *deadline) {
    return (Wait){get_deadline_after(get_time_until(clock_id, deadline)), is_wall_clock(clock_id)};
}

/* Return NULL if no slot is free: the thread then waits in real time and stays counted as busy. Requires the lock. */
static Waiter *begin_wait(Wait wait, const struct pollfd *fds, nfds_t fd_count) {
    Waiter *waiter = add_waiter(wait.deadline);
    if (!waiter) return NULL;
    waiter->follows_wall_clock = wait.follows_wall_clock;
    waiter->watched_fd_count = MIN(fd_count, MAX_WATCHED_FD_COUNT);
    for (int i = 0; i < waiter->watched_fd_count; i++) waiter->watched_fds[i] = fds[i];
    update_peers(waiter, fds, fd_count, wait.is_epoll);
    return waiter;
}

static int call_cancellable_ppoll(struct pollfd *fds, nfds_t fd_count, int64_t timeout_ns, const sigset_t *mask) {
    int saved_cancel_type;
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, &saved_cancel_type);
    int ready_count = call_raw_ppoll(fds, fd_count, timeout_ns, mask);
    pthread_setcanceltype(saved_cancel_type, NULL);
    return ready_count;
}

/* Poll `fds` until one is ready, a signal arrives or the deadline of `waiter` passes. Then remove `waiter`. */
static int poll_until_deadline(Waiter *waiter, struct pollfd *fds, nfds_t fd_count, const sigset_t *mask) {
    struct pollfd polled_fds[fd_count + 1]; /* the last is the waiter's wake_fd */
    int ready_count = 0;
    int saved_errno = errno;
    for (nfds_t i = 0; i < fd_count; i++) polled_fds[i] = fds[i];
    polled_fds[fd_count] = (struct pollfd){waiter->wake_fd, POLLIN};
    pthread_cleanup_push(end_wait, waiter);
    while (!ready_count) {
        int64_t timeout_ns = waiter->deadline - get_monotonic_time();
        if (timeout_ns <= 0) break;
        if (polled_fds[fd_count].fd < 0 && waiter->deadline < NEVER) timeout_ns = MIN(timeout_ns, POLL_INTERVAL_NS);
        ready_count = call_cancellable_ppoll(polled_fds, fd_count + 1, timeout_ns, mask);
        if (ready_count < 0) saved_errno = errno;
        if (ready_count > 0 && polled_fds[fd_count].revents) {
            ready_count--;
            polled_fds[fd_count].fd = -1;
        }
    }
    pthread_cleanup_pop(1);
    for (nfds_t i = 0; i < fd_count; i++) fds[i].revents = polled_fds[i].revents;
    errno = saved_errno;
    return ready_count;
}

int hook_ppoll(struct pollfd *, nfds_t, const struct timespec *, const sigset_t *) __asm__("ppoll");

/* Behave as ppoll, with a timeout on the virtual clock. */
static int wait_for_fds(Wait wait, struct pollfd *fds, nfds_t fd_count, const sigset_t *mask) {
    pthread_testcancel();
    int ready_count = 0;
    if (fd_count || mask) ready_count = call_raw_ppoll(fds, fd_count, 0, mask);
    int saved_errno = errno;
    if (ready_count || wait.deadline <= get_monotonic_time()) return ready_count;
    start_waker_thread();
    sigset_t saved_mask = lock_clock();
    Waiter *waiter = begin_wait(wait, fds, fd_count);
    if (!waiter) {
        unlock_clock(&saved_mask);
        struct timespec timeout = ns_to_timespec(wait.deadline - get_monotonic_time());
        return NEXT(ppoll)(fds, fd_count, &timeout, mask);
    }
    mark_thread_idle();
    if (waiter->deadline <= get_monotonic_time()) { /* this thread has skipped to its own deadline */
        remove_waiter(waiter);
        unlock_clock(&saved_mask);
        errno = saved_errno;
        return 0;
    }
    if (wait.deadline < NEVER) waiter->wake_fd = RAW_SYSCALL(SYS_eventfd2, 0, EFD_CLOEXEC);
    unlock_clock(NULL);
    errno = saved_errno;
    ready_count = poll_until_deadline(waiter, fds, fd_count, mask ?: &saved_mask);
    pthread_sigmask(SIG_SETMASK, &saved_mask, NULL);
    return ready_count;
}

HOOK(int, nanosleep, const struct timespec *duration, struct timespec *remaining) {
    if (!duration || !is_valid_timespec(duration)) return NEXT(nanosleep)(duration, remaining);
    Wait wait = make_relative_wait(duration);
    int result = wait_for_fds(wait, NULL, 0, NULL);
    if (result && remaining) *remaining = ns_to_timespec(wait.deadline - get_monotonic_time());
    return result;
}

int hook_clock_nanosleep(clockid_t, int, const struct timespec *, struct timespec *) __asm__("clock_nanosleep");

/* Return whether a sleep on `clock_id` is valid and follows skipped time. An unusual clock is tested with a deadline
 * that has expired. */
static int can_sleep_on(clockid_t clock_id) {
    if (clock_id == CLOCK_REALTIME || clock_id == CLOCK_MONOTONIC) return 1;
    return !is_cpu_clock(clock_id) && !NEXT(clock_nanosleep)(clock_id, TIMER_ABSTIME, &(struct timespec){0}, NULL);
}

HOOK(int, clock_nanosleep, clockid_t clock_id, int flags, const struct timespec *request, struct timespec *remaining) {
    if (!request || !is_valid_timespec(request) || !can_sleep_on(clock_id)) {
        return NEXT(clock_nanosleep)(clock_id, flags, request, remaining);
    }
    int saved_errno = errno;
    int result;
    if (flags & TIMER_ABSTIME) {
        result = wait_for_fds(make_absolute_wait(clock_id, request), NULL, 0, NULL);
    } else {
        result = hook_nanosleep(request, remaining);
    }
    int error = result ? errno : 0;
    errno = saved_errno;
    return error;
}

/* C11 specifies -1 for a signal, and another negative value for an error. */
HOOK(int, thrd_sleep, const struct timespec *duration, struct timespec *remaining) {
    int error = hook_clock_nanosleep(CLOCK_REALTIME, 0, duration, remaining);
    if (!error) return 0;
    return error == EINTR ? -1 : -2;
}

HOOK(int, usleep, useconds_t duration_us) {
    return wait_for_fds(make_wait_ns(duration_us * MICROSECOND), NULL, 0, NULL);
}

HOOK(unsigned, sleep, unsigned seconds) {
    struct timespec remaining = {0};
    hook_nanosleep(&(struct timespec){seconds, 0}, &remaining);
    return remaining.tv_sec;
}

HOOK(int, ppoll, struct pollfd *fds, nfds_t fd_count, const struct timespec *timeout, const sigset_t *mask) {
    if (timeout && !is_valid_timespec(timeout)) return fail_with_errno(EINVAL);
    return wait_for_fds(make_relative_wait(timeout), fds, fd_count, mask);
}

/* ZeroMQ caches its clock reading for half a million CPU cycles, so a poll that times out must take that long. */
#define ZMQ_CLOCK_CACHE_NS (SECOND / 2000)

static void expire_zmq_clock_cache(void) {
    static int has_zmq = -1;
    if (has_zmq < 0) {
        has_zmq = !!dlsym(RTLD_DEFAULT, "zmq_poll");
        dlerror(); /* clear the error of a failed lookup */
    }
    if (!has_zmq) return;
    int64_t spin_deadline = gate_real_time(CLOCK_MONOTONIC) + ZMQ_CLOCK_CACHE_NS;
    while (gate_real_time(CLOCK_MONOTONIC) < spin_deadline) continue;
}

HOOK(int, poll, struct pollfd *fds, nfds_t fd_count, int timeout_ms) {
    int ready_count = wait_for_fds(make_wait_ms(timeout_ms), fds, fd_count, NULL);
    if (!ready_count && timeout_ms > 0) expire_zmq_clock_cache();
    return ready_count;
}

/* _FORTIFY_SOURCE turns calls into the names that end in _chk. libc's own versions report an overflow. */
HOOK(int, __poll_chk, struct pollfd *fds, nfds_t fd_count, int timeout_ms, size_t buffer_size) {
    if (buffer_size / sizeof *fds < fd_count) return NEXT(__poll_chk)(fds, fd_count, timeout_ms, buffer_size);
    return hook_poll(fds, fd_count, timeout_ms);
}

HOOK(int, __ppoll_chk, struct pollfd *fds, nfds_t fd_count, const struct timespec *timeout, const sigset_t *mask,
     size_t buffer_size) {
    if (buffer_size / sizeof *fds < fd_count) return NEXT(__ppoll_chk)(fds, fd_count, timeout, mask, buffer_size);
    return hook_ppoll(fds, fd_count, timeout, mask);
}

HOOK(int, pselect, int fd_limit, fd_set *read_fds, fd_set *write_fds, fd_set *except_fds,
     const struct timespec *timeout, const sigset_t *mask) {
    if (fd_limit < 0 || fd_limit > FD_SETSIZE || (timeout && !is_valid_timespec(timeout))) {
        return NEXT(pselect)(fd_limit, read_fds, write_fds, except_fds, timeout, mask);
    }
    struct pollfd fds[fd_limit + 1];
    nfds_t fd_count = 0;
    for (int fd = 0; fd < fd_limit; fd++) {
        short events = 0;
        if (read_fds && FD_ISSET(fd, read_fds)) events |= POLLIN;
        if (write_fds && FD_ISSET(fd, write_fds)) events |= POLLOUT;
        if (except_fds && FD_ISSET(fd, except_fds)) events |= POLLPRI;
        if (events) fds[fd_count++] = (struct pollfd){fd, events, 0};
    }
    if (wait_for_fds(make_relative_wait(timeout), fds, fd_count, mask) < 0) return -1;
    /* The wait is over. libc fills in the sets. */
    return NEXT(pselect)(fd_limit, read_fds, write_fds, except_fds, timeout ? &(struct timespec){0} : NULL, mask);
}

HOOK(int, select, int fd_limit, fd_set *read_fds, fd_set *write_fds, fd_set *except_fds, struct timeval *timeout) {
    if (!timeout) return hook_pselect(fd_limit, read_fds, write_fds, except_fds, NULL, NULL);
    if (timeout->tv_sec < 0 || timeout->tv_usec < 0) return fail_with_errno(EINVAL);
    struct timespec duration = ns_to_timespec(timespec_to_ns(timeval_to_timespec(*timeout)));
    int64_t deadline = get_deadline_after(timespec_to_ns(duration));
    int ready_count = hook_pselect(fd_limit, read_fds, write_fds, except_fds, &duration, NULL);
    *timeout = timespec_to_timeval(ns_to_timespec(deadline - get_monotonic_time()));
    return ready_count;
}

static int wait_for_epoll_events(Wait wait, int fd, struct epoll_event *events, int max_count, const sigset_t *mask) {
    wait.is_epoll = 1;
    for (;;) { /* another thread may take the event first */
        int ready_count = RAW_SYSCALL(SYS_epoll_pwait, fd, (long)events, max_count, 0, (long)mask, KERNEL_SIGSET_BYTES);
        if (ready_count) return ready_count;
        ready_count = wait_for_fds(wait, &(struct pollfd){fd, POLLIN}, 1, mask);
        if (ready_count <= 0) return ready_count;
    }
}

HOOK(int, epoll_wait, int fd, struct epoll_event *events, int max_count, int timeout_ms) {
    return wait_for_epoll_events(make_wait_ms(timeout_ms), fd, events, max_count, NULL);
}

HOOK(int, epoll_pwait, int fd, struct epoll_event *events, int max_count, int timeout_ms, const sigset_t *mask) {
    return wait_for_epoll_events(make_wait_ms(timeout_ms), fd, events, max_count, mask);
}

HOOK(int, epoll_pwait2, int fd, struct epoll_event *events, int max_count, const struct timespec *timeout,
     const sigset_t *mask) {
    if (timeout && !is_valid_timespec(timeout)) return fail_with_errno(EINVAL);
    return wait_for_epoll_events(make_relative_wait(timeout), fd, events, max_count, mask);
}

/* Return the socket's SO_RCVTIMEO or SO_SNDTIMEO in nanoseconds, or 0 if it has none. */
int64_t gate_socket_timeout(int fd, int option) {
    struct timeval timeout = {0};
    RAW_SYSCALL(SYS_getsockopt, fd, SOL_SOCKET, option, (long)&timeout, (long)&(socklen_t){sizeof timeout});
    return timespec_to_ns(timeval_to_timespec(timeout));
}

/* If a receive on `fd` would block with a timeout, do that wait on the virtual clock.
 * Return nonzero, with errno set, if the timeout expired or the wait was interrupted. */
static int wait_for_receive(int fd, int flags) {
    int saved_errno = errno;
    int ready_count = 1;
    int64_t timeout_ns = flags & (MSG_DONTWAIT | MSG_ERRQUEUE | MSG_OOB) ? 0 : gate_socket_timeout(fd, SO_RCVTIMEO);
    if (timeout_ns && !(RAW_SYSCALL(SYS_fcntl, fd, F_GETFL) & O_NONBLOCK)) {
        ready_count = wait_for_fds(make_wait_ns(timeout_ns), &(struct pollfd){fd, POLLIN}, 1, NULL);
    }
    if (ready_count >= 0) errno = ready_count ? saved_errno : EAGAIN;
    return ready_count <= 0;
}

/* The variable arguments are the function's parameters after `fd`. */
#define RECEIVE_HOOK(name, flags, call_arguments, ...) \
    HOOK(ssize_t, name, int fd, __VA_ARGS__) { \
        if (wait_for_receive(fd, flags)) return -1; \
        return NEXT(name) call_arguments; \
    }

RECEIVE_HOOK(read, size ? 0 : MSG_DONTWAIT, (fd, buffer, size), void *buffer, size_t size)
RECEIVE_HOOK(__read_chk, size ? 0 : MSG_DONTWAIT, (fd, buffer, size, buffer_size),
             void *buffer, size_t size, size_t buffer_size)
RECEIVE_HOOK(readv, 0, (fd, iov, iov_count), void *iov, int iov_count)
RECEIVE_HOOK(recv, flags, (fd, buffer, size, flags), void *buffer, size_t size, int flags)
RECEIVE_HOOK(__recv_chk, flags, (fd, buffer, size, buffer_size, flags),
             void *buffer, size_t size, size_t buffer_size, int flags)
RECEIVE_HOOK(recvfrom, flags, (fd, buffer, size, flags, address, address_size),
             void *buffer, size_t size, int flags, void *address, void *address_size)
RECEIVE_HOOK(__recvfrom_chk, flags, (fd, buffer, size, buffer_size, flags, address, address_size),
             void *buffer, size_t size, size_t buffer_size, int flags, void *address, void *address_size)
RECEIVE_HOOK(recvmsg, flags, (fd, message, flags), void *message, int flags)

static void (*accept_callback)(void);

void gate_on_accept(void (*callback)(void)) { accept_callback = callback; }

HOOK(int, accept4, int fd, void *address, socklen_t *address_size, int flags) {
    if (wait_for_receive(fd, 0)) return -1;
    int accepted_fd = NEXT(accept4)(fd, address, address_size, flags);
    if (accepted_fd >= 0 && accept_callback) accept_callback();
    return accepted_fd;
}

HOOK(int, accept, int fd, void *address, socklen_t *address_size) { return hook_accept4(fd, address, address_size, 0); }
