/* Kernel timers: setitimer, timerfd and POSIX timers.
 *
 * Invariants:
 * - Timers run in the kernel, in real time. Each process shortens its own by the time that was skipped.
 * - `timer_waiter` stands for all of this process's tracked timers, and has the earliest of their deadlines.
 * - `timers`, `timer_count` and `timer_waiter` change only with the lock held, or in a newly forked child. */

enum { MAX_TIMER_COUNT = 256 };
/* adopt_timers probes the kernel's timer ids below this. */
enum { PROBED_TIMER_ID_COUNT = 32 };
/* Marks a timerfd that is shortened. The kernel ignores this flag on a relative setting, and shows it in /proc. */
enum { TIMERFD_MARKER = TFD_TIMER_CANCEL_ON_SET };
/* A setting of 0 would disarm a timer, and setitimer's resolution is one microsecond. */
#define MIN_TIMER_NS MICROSECOND
/* How long to wait for a timerfd that is due to become readable. */
#define TIMERFD_EXPIRY_TIMEOUT_NS (SECOND / 10)

typedef struct {
    /* A KIND_POSIX id is libc's timer_t. A KIND_RAW_POSIX id is the kernel's. */
    enum { KIND_ITIMER = 1, KIND_TIMERFD, KIND_POSIX, KIND_RAW_POSIX } kind;
    long id;
} Timer;

static Timer timers[MAX_TIMER_COUNT];
static int timer_count;
static Waiter *timer_waiter;

int hook_timer_settime(timer_t, int, const struct itimerspec *, struct itimerspec *) __asm__("timer_settime");

static struct itimerspec read_timer(Timer timer) {
    struct itimerspec setting = {0};
    struct itimerval itimer;
    if (timer.kind == KIND_TIMERFD) RAW_SYSCALL(SYS_timerfd_gettime, timer.id, (long)&setting);
    if (timer.kind == KIND_RAW_POSIX) RAW_SYSCALL(SYS_timer_gettime, timer.id, (long)&setting);
    if (timer.kind == KIND_POSIX) timer_gettime((timer_t)timer.id, &setting);
    if (timer.kind == KIND_ITIMER && !RAW_SYSCALL(SYS_getitimer, ITIMER_REAL, (long)&itimer)) {
        setting = (struct itimerspec){timeval_to_timespec(itimer.it_interval), timeval_to_timespec(itimer.it_value)};
    }
    return setting;
}

static int write_timer(Timer timer, struct itimerspec setting) {
    struct itimerval itimer = {timespec_to_timeval(setting.it_interval), timespec_to_timeval(setting.it_value)};
    if (timer.kind == KIND_TIMERFD) return RAW_SYSCALL(SYS_timerfd_settime, timer.id, TIMERFD_MARKER, (long)&setting);
    if (timer.kind == KIND_RAW_POSIX) return RAW_SYSCALL(SYS_timer_settime, timer.id, 0, (long)&setting);
    if (timer.kind == KIND_POSIX) {
        return NEXT_VERSIONED("GLIBC_2.3.3", timer_settime)((timer_t)timer.id, 0, &setting, NULL);
    }
    return RAW_SYSCALL(SYS_setitimer, ITIMER_REAL, (long)&itimer);
}

/* Shorten every timer by the time skipped since the last call, and stop tracking the disarmed ones.
 * Return a bit mask of the kinds of timer that this made fire. Requires the lock. */
static int sync_timers(void) {
    if (!timer_waiter) return 0;
    int64_t skipped_ns = state->skipped_ns - timer_waiter->applied_skipped_ns;
    int64_t min_remaining_ns = NEVER;
    struct itimerspec settings[MAX_TIMER_COUNT];
    int fired_kinds = 0;
    int armed_count = 0;
    /* All are read before any is written, since one timer may be tracked under two ids. */
    for (int i = 0; i < timer_count; i++) {
        settings[armed_count] = read_timer(timers[i]);
        if (timespec_to_ns(settings[armed_count].it_value)) timers[armed_count++] = timers[i];
    }
    timer_count = armed_count;
    for (int i = 0; i < timer_count; i++) {
        int64_t remaining_ns = timespec_to_ns(settings[i].it_value) - skipped_ns;
        struct pollfd expiry = {timers[i].id, POLLIN};
        settings[i].it_value = ns_to_timespec(remaining_ns > MIN_TIMER_NS ? remaining_ns : MIN_TIMER_NS);
        /* Setting a timerfd erases an expiry that has not been read, so make it expire again. */
        if (skipped_ns && timers[i].kind == KIND_TIMERFD && call_raw_ppoll(&expiry, 1, 0, NULL) > 0) {
            remaining_ns = 0;
            settings[i].it_value = ns_to_timespec(1);
        }
        if (skipped_ns) write_timer(timers[i], settings[i]);
        if (skipped_ns && remaining_ns <= MIN_TIMER_NS) {
            if (timers[i].kind == KIND_TIMERFD) call_raw_ppoll(&expiry, 1, TIMERFD_EXPIRY_TIMEOUT_NS, NULL);
            fired_kinds |= 1 << timers[i].kind;
            remaining_ns = timespec_to_ns(settings[i].it_interval) ?: NEVER;
        }
        min_remaining_ns = MIN(min_remaining_ns, remaining_ns);
    }
    timer_waiter->deadline = get_deadline_after(min_remaining_ns);
    timer_waiter->applied_skipped_ns = state->skipped_ns;
    timer_waiter->is_waker_notified = 0;
    timer_waiter->first_due_round = 0;
    if (!timer_count) {
        timer_waiter->pid = 0;
        timer_waiter = NULL;
    }
    return fired_kinds;
}

/* Add `timer` to `timers`. Return 0 if there is no free slot for it or for its waiter. Requires the lock. */
static int track_timer(Timer timer) {
    int index = 0;
    while (index < timer_count && (timers[index].kind != timer.kind || timers[index].id != timer.id)) index++;
    if (index == MAX_TIMER_COUNT) return 0;
    if (!timer_waiter) timer_waiter = add_waiter(NEVER);
    if (!timer_waiter) return 0;
    if (!timer_waiter->is_timer) {
        timer_waiter->is_timer = 1;
        timer_waiter->applied_skipped_ns = state->skipped_ns;
    }
    if (index == timer_count) timers[timer_count++] = timer;
    return 1;
}

/* Track the timers that were set without libc, or before an exec: /proc does not show when they are due.
 * Requires the lock. */
static void adopt_timers(void) {
    for (int id = -1; id < PROBED_TIMER_ID_COUNT; id++) {
        Timer timer = id < 0 ? (Timer){KIND_ITIMER} : (Timer){KIND_RAW_POSIX, id};
        if (timespec_to_ns(read_timer(timer).it_value)) track_timer(timer);
    }
    sync_timers();
}

/* Arm or disarm `timer`. An absolute `setting` is converted to a relative one. */
static int set_timer(Timer timer, int is_absolute, struct itimerspec setting, struct itimerspec *old_setting) {
    if (!is_valid_timespec(&setting.it_value) || !is_valid_timespec(&setting.it_interval)) {
        return fail_with_errno(EINVAL);
    }
    start_waker_thread();
    sigset_t saved_mask = lock_clock();
    sync_timers();
    if (is_absolute && timespec_to_ns(setting.it_value)) {
        int64_t remaining_ns = get_time_until(infer_clock(&setting.it_value), &setting.it_value);
        setting.it_value = ns_to_timespec(remaining_ns > 0 ? remaining_ns : 1);
    }
    if (old_setting) *old_setting = read_timer(timer);
    int is_tracked = track_timer(timer) && state->marker;
    int result;
    if (is_tracked || timer.kind != KIND_TIMERFD) {
        result = write_timer(timer, setting);
    } else {
        result = RAW_SYSCALL(SYS_timerfd_settime, timer.id, 0, (long)&setting); /* without TIMERFD_MARKER */
    }
    int saved_errno = errno;
    sync_timers();
    unlock_clock(&saved_mask);
    errno = saved_errno;
    return result;
}

HOOK(int, timerfd_settime, int fd, int flags, const struct itimerspec *setting, struct itimerspec *old_setting) {
    if (!setting || flags & ~(TFD_TIMER_ABSTIME | TFD_TIMER_CANCEL_ON_SET)) {
        return RAW_SYSCALL(SYS_timerfd_settime, fd, flags, (long)setting, (long)old_setting);
    }
    return set_timer((Timer){KIND_TIMERFD, fd}, flags & TFD_TIMER_ABSTIME, *setting, old_setting);
}

HOOK(int, timer_settime, timer_t id, int flags, const struct itimerspec *setting, struct itimerspec *old_setting) {
    if (!setting) return fail_with_errno(EINVAL);
    return set_timer((Timer){KIND_POSIX, (long)id}, flags & TIMER_ABSTIME, *setting, old_setting);
}

HOOK(int, setitimer, int which, const struct itimerval *setting, struct itimerval *old_setting) {
    if (which != ITIMER_REAL || !setting) return RAW_SYSCALL(SYS_setitimer, which, (long)setting, (long)old_setting);
    struct itimerspec previous = {0};
    struct itimerspec requested = {timeval_to_timespec(setting->it_interval), timeval_to_timespec(setting->it_value)};
    int result = set_timer((Timer){KIND_ITIMER}, 0, requested, &previous);
    if (old_setting && !result) {
        *old_setting =
            (struct itimerval){timespec_to_timeval(previous.it_interval), timespec_to_timeval(previous.it_value)};
    }
    return result;
}

/* Return the time that remained of the previous alarm. */
static int64_t set_alarm(int64_t delay_ns, int64_t interval_ns) {
    struct itimerspec previous = {0};
    struct itimerspec requested = {ns_to_timespec(interval_ns), ns_to_timespec(delay_ns)};
    set_timer((Timer){KIND_ITIMER}, 0, requested, &previous);
    return timespec_to_ns(previous.it_value);
}

/* The kernel rounds the remaining time to the nearest second, but never reports 0 for a pending alarm. */
HOOK(unsigned, alarm, unsigned seconds) {
    int64_t remaining_ns = set_alarm(seconds * SECOND, 0);
    if (remaining_ns && remaining_ns < SECOND) return 1;
    return (remaining_ns + SECOND / 2) / SECOND;
}

HOOK(useconds_t, ualarm, useconds_t delay_us, useconds_t interval_us) {
    if (delay_us >= SECOND / MICROSECOND || interval_us >= SECOND / MICROSECOND) return fail_with_errno(EINVAL);
    return set_alarm(delay_us * MICROSECOND, interval_us * MICROSECOND) / MICROSECOND;
}

/* Intercept the timers that /proc cannot show, futexes, and the clock readings that would disagree with libc's. */
HOOK(long, syscall, long number, long arg1, long arg2, long arg3, long arg4, long arg5, long arg6) {
#ifdef SYS_alarm
    if (number == SYS_alarm) return hook_alarm(arg1);
#endif
    if (number == SYS_futex) return handle_futex_syscall(arg1, arg2, arg3, arg4, arg5, arg6);
    if (number == SYS_setitimer) return hook_setitimer(arg1, (void *)arg2, (void *)arg3);
    if (number == SYS_timer_settime && arg3) {
        Timer timer = {KIND_RAW_POSIX, (int)arg1};
        return set_timer(timer, arg2 & TIMER_ABSTIME, *(struct itimerspec *)arg3, (void *)arg4);
    }
    if (number == SYS_clock_gettime && arg2) return hook_clock_gettime(arg1, (void *)arg2);
    if (number == SYS_gettimeofday) return hook_gettimeofday((void *)arg1, (void *)arg2);
#ifdef SYS_time
    if (number == SYS_time) return hook_time((void *)arg1);
#endif
    return RAW_SYSCALL(number, arg1, arg2, arg3, arg4, arg5, arg6);
}
