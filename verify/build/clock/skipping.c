/* Skipping time. A round starts when the gate has seen every thread idle and calls gate_skip. It lasts until the
 * target is reached or nothing makes progress.
 *
 * Invariants:
 * - Time is skipped only during a round, and only while no thread that was released from a wait is still busy.
 *   So each heartbeat runs to its end, in order, and sees the time that it slept for.
 * - The last thread to become idle performs the skip.
 * - A thread is in `busy_thread_count` exactly if its `busy_round` is the current round.
 * - Every function requires the lock, unless it acquires the lock itself. */

/* A round ends when nothing has made progress for this long. */
static const int64_t STALL_TIMEOUT_NS = SECOND / 500;
/* CPU time of other threads, during one stall timeout, above which they count as making progress. */
#define MIN_PROGRESS_CPU_NS (STALL_TIMEOUT_NS / 8)
/* The real time after which gate_skip returns control to the gate. */
static const int64_t MAX_ROUND_NS = SECOND / 2;
/* How often a wait that cannot be woken reads the clock. */
static const int64_t POLL_INTERVAL_NS = SECOND / 200;

static THREAD_LOCAL int busy_round;
static THREAD_LOCAL int has_exit_handler;
static pthread_key_t thread_exit_key;

int hook_pthread_cond_broadcast(pthread_cond_t *condition) __asm__("pthread_cond_broadcast");

/* Does not require the lock. */
static int broadcast_condition(pthread_cond_t *condition) {
    return NEXT_VERSIONED("GLIBC_2.3.2", pthread_cond_broadcast)(condition);
}

/* For a thread whose signals are already blocked. */
static void acquire_mutex(void) {
    if (pthread_mutex_lock(&state->lock) == EOWNERDEAD) pthread_mutex_consistent(&state->lock);
}

/* Block all signals, since a handler may sleep too, and acquire the lock. Return the previous signal mask. */
static sigset_t lock_clock(void) {
    sigset_t all_signals;
    sigset_t saved_mask;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &saved_mask);
    acquire_mutex();
    return saved_mask;
}

/* Release the lock. Signals stay blocked if `saved_mask` is NULL. */
static void unlock_clock(const sigset_t *saved_mask) {
    pthread_mutex_unlock(&state->lock);
    if (saved_mask) pthread_sigmask(SIG_SETMASK, saved_mask, NULL);
}

static int is_local(const Waiter *waiter) { return waiter->pid == current_pid; }

static int is_due(const Waiter *waiter, int64_t current_time) {
    return waiter->deadline <= current_time || (waiter->is_timer && waiter->applied_skipped_ns != state->skipped_ns);
}

/* Return whether `waiter` was woken in two rounds to no effect, and was seen idle after it must have read the clock.
 * Then its process has died, or it is blocked on a lock. */
static int is_stuck(const Waiter *waiter) {
    return waiter->first_due_round && state->round > waiter->first_due_round + 1 &&
           state->idle_observed_at > waiter->first_due_at + 2 * POLL_INTERVAL_NS;
}

/* Take a free slot, or else the slot of a process that has died. Return NULL if there is neither. */
static Waiter *add_waiter(int64_t deadline) {
    Waiter *waiter = state->waiters;
    Waiter *end = waiter + MAX_WAITER_COUNT;
    while (waiter < end && waiter->pid) waiter++;
    if (waiter == end) {
        waiter = state->waiters;
        while (waiter < end && !RAW_SYSCALL(SYS_kill, waiter->pid, 0)) waiter++;
    }
    if (waiter == end) return NULL;
    if (waiter >= state->waiters + state->waiter_slot_count) state->waiter_slot_count = waiter - state->waiters + 1;
    *waiter = (Waiter){.pid = current_pid, .deadline = deadline, .wake_fd = -1};
    return waiter;
}

static void end_round(void) {
    state->skip_target = 0;
    notify_futex(&state->round_end_futex);
}

static int has_ready_fd(Waiter *waiter) {
    return is_local(waiter) && waiter->watched_fd_count &&
           call_raw_ppoll(waiter->watched_fds, waiter->watched_fd_count, 0, NULL) > 0;
}

static int has_ready_waiter(void) {
    FOR_EACH_WAITER(waiter) {
        if (has_ready_fd(waiter)) return 1;
    }
    return 0;
}

/* A thread that a timer wakes from anything but a hooked wait is not counted as busy. So the round ends, and the gate
 * must see that thread become idle. */
static void fire_due_timers(void) {
    int fired_kinds = sync_timers();
    if (fired_kinds && !(fired_kinds == 1 << KIND_TIMERFD && has_ready_waiter())) end_round();
}

/* Return whether any waiter is due. A waiter of another process is woken by that process's waker thread. */
static int wake_due_waiters(void) {
    int has_due_waiter = 0;
    int must_notify_wakers = 0;
    int64_t current_time = get_monotonic_time();
    if (timer_waiter && is_due(timer_waiter, current_time)) fire_due_timers();
    FOR_EACH_WAITER(waiter) {
        if (!is_due(waiter, current_time) || is_stuck(waiter)) continue;
        has_due_waiter = 1;
        if (!waiter->first_due_round) {
            waiter->first_due_round = state->round;
            waiter->first_due_at = gate_real_time(CLOCK_MONOTONIC);
        }
        if (!is_local(waiter)) {
            must_notify_wakers |= !waiter->is_waker_notified;
            waiter->is_waker_notified = 1;
        } else if (waiter->is_condition) {
            broadcast_condition(waiter->sync_object);
        } else if (waiter->wake_fd >= 0) {
            RAW_SYSCALL(SYS_write, waiter->wake_fd, (long)&(uint64_t){1}, sizeof(uint64_t));
        }
    }
    if (must_notify_wakers) notify_futex(&state->waker_futex);
    return has_due_waiter;
}

/* Skip to the next deadline, unless a thread is busy or about to be.
 *
 * A thread that was woken from a lock or a pipe is not counted as busy. So that time does not run ahead of it, the
 * final skip, or one more than twice as long as any in this round, requires `is_idle_confirmed`: that the gate has
 * just seen every thread idle. */
static void skip_if_idle(int is_idle_confirmed) {
    if (!state->skip_target || state->busy_thread_count) return;
    if (wake_due_waiters()) return;
    if (!state->skip_target) return; /* a timer has ended the round */
    int64_t next_time = state->skip_target;
    int64_t current_time = get_monotonic_time();
    FOR_EACH_WAITER(waiter) {
        if (is_stuck(waiter)) continue;
        if (waiter->signaled_round == state->round) return;
        if (waiter->peer_written_at > state->idle_observed_at) return;
        if (has_ready_fd(waiter)) return;
        next_time = MIN(next_time, waiter->deadline);
    }
    int64_t min_next_time = MIN(current_time + state->min_skip_ns, state->skip_target);
    if (!is_idle_confirmed &&
        (next_time == state->skip_target || next_time - current_time > 2 * state->longest_skip_ns)) {
        end_round();
        return;
    }
    if (next_time < min_next_time) {
        next_time = min_next_time;
        state->has_coalesced_ticks = 1;
    }
    if (next_time - current_time > state->longest_skip_ns) state->longest_skip_ns = next_time - current_time;
    if (next_time > current_time) state->skipped_ns += next_time - current_time;
    state->skip_count++;
    if (state->skip_count == state->max_skip_count || next_time == state->skip_target) end_round();
    wake_due_waiters();
}

static void mark_thread_busy(void) {
    if (busy_round != state->round) state->busy_thread_count++;
    busy_round = state->round;
    if (!has_exit_handler) {
        has_exit_handler = 1;
        pthread_setspecific(thread_exit_key, &thread_exit_key);
    }
}

static void mark_thread_idle(void) {
    if (busy_round == state->round) state->busy_thread_count--;
    busy_round = 0;
    skip_if_idle(0);
}

static void remove_waiter(Waiter *removed) {
    /* A signal to a condition variable may have released this thread, and not the one that it was attributed to. */
    if (removed->sync_object && removed->signaled_round != state->round) {
        FOR_EACH_WAITER(waiter) {
            if (is_local(waiter) && waiter->sync_object == removed->sync_object &&
                waiter->signaled_round == state->round) {
                waiter->signaled_round = 0;
                break;
            }
        }
    }
    if (removed->wake_fd >= 0) RAW_SYSCALL(SYS_close, removed->wake_fd);
    removed->pid = 0;
    while (state->waiter_slot_count && !state->waiters[state->waiter_slot_count - 1].pid) state->waiter_slot_count--;
    mark_thread_busy();
}

/* Also the cancellation handler of a wait. */
static void end_wait(void *waiter) {
    sigset_t saved_mask = lock_clock();
    remove_waiter(waiter);
    unlock_clock(&saved_mask);
}

/* Mark up to `max_count` waiters on `sync_object` as signaled. Such a thread prevents skips from this moment, and not
 * only from when it is scheduled. */
static void mark_signaled(void *sync_object, int max_count) {
    if (!state->marker) return;
    sigset_t saved_mask = lock_clock();
    FOR_EACH_WAITER(waiter) {
        if (!is_local(waiter) || waiter->sync_object != sync_object || waiter->signaled_round == state->round) continue;
        if (max_count-- > 0) waiter->signaled_round = state->round;
    }
    unlock_clock(&saved_mask);
}

static int64_t get_other_threads_cpu_time(void) {
    return gate_real_time(CLOCK_PROCESS_CPUTIME_ID) - gate_real_time(CLOCK_THREAD_CPUTIME_ID);
}

/* Release the lock until the round ends or STALL_TIMEOUT_NS passes. Return whether anything made progress. */
static int wait_for_progress(void) {
    int64_t skip_count_before = state->skip_count;
    int64_t cpu_time_before = get_other_threads_cpu_time();
    int futex_value = state->round_end_futex;
    MARKED_TIMEOUT(timeout, STALL_TIMEOUT_NS);
    unlock_clock(NULL);
    RAW_SYSCALL(SYS_futex, (long)&state->round_end_futex, FUTEX_WAIT, futex_value, (long)&timeout);
    acquire_mutex();
    return state->skip_count != skip_count_before ||
           get_other_threads_cpu_time() - cpu_time_before > MIN_PROGRESS_CPU_NS;
}

/* Repeat, once, a signal of the previous round that did not end the wait. A signal that is sent without the mutex can
 * arrive just before the wait begins, although in real time it would have arrived long after. */
static void repeat_missed_signal(Waiter *waiter) {
    if (!is_local(waiter) || !waiter->is_condition) return;
    if (!waiter->signaled_round || waiter->signaled_round != state->round - 1) return;
    if (waiter->resignal_count++) return;
    waiter->signaled_round = state->round;
    broadcast_condition(waiter->sync_object);
}

/* Run one round, towards `target` on the virtual monotonic clock. If `target` is 0, the target is the earliest deadline
 * of a wait on a peer.
 *
 * `busy_thread_count` is reset when a round ends, and not when the next begins. The gate sees every thread idle in
 * between, at `idle_observed_at`, but a thread whose wait expires in real time just then must be counted.
 *
 * `reply` receives the total time skipped, this round's skip count, whether ticks were coalesced, and whether a thread
 * was still counted as busy, as one that is blocked outside a hooked wait is. */
void gate_skip(int64_t target, int64_t min_skip_ns, int64_t max_skip_count, int64_t idle_observed_at,
               int64_t reply[4]) {
    acquire_mutex();
    state->skip_count = 0;
    state->has_coalesced_ticks = 0;
    state->longest_skip_ns = SECOND;
    state->min_skip_ns = min_skip_ns;
    state->max_skip_count = max_skip_count;
    state->idle_observed_at = idle_observed_at;
    int64_t peer_deadline = NEVER;
    int64_t round_deadline = gate_real_time(CLOCK_MONOTONIC) + MAX_ROUND_NS;
    FOR_EACH_WAITER(waiter) {
        if (has_ready_fd(waiter)) waiter->watched_fd_count = 0; /* its thread left the wait by a longjmp */
        repeat_missed_signal(waiter);
        if (waiter->waits_on_peer && !is_stuck(waiter)) peer_deadline = MIN(peer_deadline, waiter->deadline);
    }
    adopt_timers();
    if (!target && peer_deadline < NEVER) target = peer_deadline;
    state->skip_target = target;
    int is_idle_confirmed = 1;
    do {
        /* Notify again, since a condition variable can miss a broadcast that arrives as its wait begins. */
        FOR_EACH_WAITER(waiter) waiter->is_waker_notified = 0;
        skip_if_idle(is_idle_confirmed);
        is_idle_confirmed = 0;
    } while (state->skip_target && wait_for_progress() && gate_real_time(CLOCK_MONOTONIC) < round_deadline);
    reply[0] = state->skipped_ns;
    reply[1] = state->skip_count;
    reply[2] = state->has_coalesced_ticks;
    reply[3] = state->busy_thread_count > 0;
    state->busy_thread_count = 0;
    state->skip_target = 0;
    state->round++;
    unlock_clock(NULL);
}

/* Step the wall clock by `delta_ns`. As in the kernel, a wait for an absolute wall clock time follows the step, and
 * any other wait keeps its duration. */
void gate_step_wall_clock(int64_t delta_ns) {
    acquire_mutex();
    state->wall_clock_offset += delta_ns;
    FOR_EACH_WAITER(waiter) {
        if (waiter->follows_wall_clock && waiter->deadline < NEVER) waiter->deadline -= delta_ns;
    }
    wake_due_waiters();
    unlock_clock(NULL);
}
