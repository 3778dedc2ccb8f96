/* Clock readings.
 *
 * Invariants:
 * - A monotonic clock reads real time plus `skipped_ns`. A wall clock adds `wall_clock_offset`, unless it is frozen.
 * - CPU clocks are not virtualized.
 * - No function here takes the lock: the fields that they use are atomic. */

int hook_clock_gettime(clockid_t clock_id, struct timespec *reading) __asm__("clock_gettime");

int64_t gate_real_time(clockid_t clock_id) {
    struct timespec reading = {0};
    NEXT(clock_gettime)(clock_id, &reading);
    return timespec_to_ns(reading);
}

static int is_cpu_clock(clockid_t clock_id) {
    return clock_id < 0 || clock_id == CLOCK_PROCESS_CPUTIME_ID || clock_id == CLOCK_THREAD_CPUTIME_ID;
}

static int is_wall_clock(clockid_t clock_id) {
    return clock_id == CLOCK_REALTIME || clock_id == CLOCK_REALTIME_COARSE || clock_id == CLOCK_REALTIME_ALARM ||
           clock_id == CLOCK_TAI;
}

/* Return the virtual time on `clock_id`. */
int64_t gate_soul_time(clockid_t clock_id) {
    if (!is_wall_clock(clock_id)) return gate_real_time(clock_id) + state->skipped_ns;
    int64_t step = state->wall_clock_step;
    int64_t skipped_ns = state->skipped_ns;
    if (step) skipped_ns -= (skipped_ns - state->step_origin) % step;
    return state->frozen_wall_time ?: gate_real_time(clock_id) + skipped_ns + state->wall_clock_offset;
}

/* Make the wall clock follow skipped time in multiples of `step_ns`, or continuously if `step_ns` is 0. */
void gate_set_wall_clock_step(int64_t step_ns) {
    state->step_origin = state->skipped_ns;
    state->wall_clock_step = step_ns;
}

/* Set the wall clock, and unfreeze it. */
void gate_set_time(long long wall_time) {
    state->wall_clock_offset = wall_time - gate_real_time(CLOCK_REALTIME) - state->skipped_ns;
    state->frozen_wall_time = 0;
}

void gate_freeze_time(long long wall_time) { state->frozen_wall_time = wall_time; }

static int64_t get_monotonic_time(void) { return gate_soul_time(CLOCK_MONOTONIC); }

static int64_t get_deadline_after(int64_t duration) { return MIN(get_monotonic_time() + duration, NEVER); }

static int64_t get_time_until(clockid_t clock_id, const struct timespec *deadline) {
    return timespec_to_ns(*deadline) - gate_soul_time(clock_id);
}

/* Return the clock whose reading is nearer to `deadline`. Neither a condition variable nor a timer exposes the clock
 * that it was created with, but the two clocks are decades apart. */
static clockid_t infer_clock(const struct timespec *deadline) {
    if (llabs(get_time_until(CLOCK_REALTIME, deadline)) < llabs(get_time_until(CLOCK_MONOTONIC, deadline))) {
        return CLOCK_REALTIME;
    }
    return CLOCK_MONOTONIC;
}

HOOK(int, clock_gettime, clockid_t clock_id, struct timespec *reading) {
    if (NEXT(clock_gettime)(clock_id, reading)) return -1; /* the kernel decides which clock ids exist */
    if (!is_cpu_clock(clock_id)) *reading = ns_to_timespec(gate_soul_time(clock_id));
    return 0;
}

HOOK(int, gettimeofday, struct timeval *reading, struct timezone *zone) {
    if (zone) *zone = (struct timezone){0};
    if (reading) *reading = timespec_to_timeval(ns_to_timespec(gate_soul_time(CLOCK_REALTIME)));
    return 0;
}

HOOK(time_t, time, time_t *reading) {
    time_t seconds = gate_soul_time(CLOCK_REALTIME) / SECOND;
    if (reading) *reading = seconds;
    return seconds;
}

/* The headers at build time may be older than the libc at run time, which decides which bases exist. */
#ifndef TIME_MONOTONIC
#define TIME_MONOTONIC 2
#endif

HOOK(int, timespec_get, struct timespec *reading, int base) {
    int result = NEXT(timespec_get)(reading, base);
    if (result == TIME_UTC) *reading = ns_to_timespec(gate_soul_time(CLOCK_REALTIME));
    if (result == TIME_MONOTONIC) *reading = ns_to_timespec(gate_soul_time(CLOCK_MONOTONIC));
    return result;
}

/* The layout of `struct timeb`. */
typedef struct {
    time_t seconds;
    unsigned short milliseconds;
    short zone_minutes;
    short is_dst;
} Timeb;

HOOK(int, ftime, Timeb *reading) {
    struct timespec wall_time = ns_to_timespec(gate_soul_time(CLOCK_REALTIME));
    *reading = (Timeb){wall_time.tv_sec, wall_time.tv_nsec / MILLISECOND};
    return 0;
}

HOOK(clock_t, times, struct tms *cpu_times) {
    clock_t ticks = NEXT(times)(cpu_times);
    if (ticks == (clock_t)-1) return ticks;
    return ticks + state->skipped_ns / (SECOND / sysconf(_SC_CLK_TCK));
}
