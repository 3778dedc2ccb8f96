/* The probe. Its files are compiled as one translation unit, this header first.
 *
 * Invariants:
 * - It is linked into the instrumented program only. The release executable contains none of it.
 * - El functions keep their names, so a soul may define its own `send` or `signal`. For such names, the probe makes
 *   the system call, or calls libc by a reserved name. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <locale.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#pragma weak dladdr
#pragma weak dlsym
#define SECOND 1000000000LL
/* Weak, since a name that the runtime defines itself is not wrapped. */
#define DECLARE_REAL(name) extern __typeof__(name) __real_##name __attribute__((weak))

/* Defined and documented in the clock library. */
int64_t gate_real_time(clockid_t clock_id);
int64_t gate_soul_time(clockid_t clock_id);
int64_t gate_socket_timeout(int fd, int option);
void gate_set_wall_clock_step(int64_t step_ns);
void gate_set_time(long long wall_time);
void gate_step_wall_clock(int64_t delta_ns);
void gate_on_accept(void (*callback)(void));
void gate_skip(int64_t target, int64_t min_skip_ns, int64_t max_skip_count, int64_t idle_observed_at, int64_t reply[4]);
int gate_join_within(pthread_t thread, int64_t timeout_ns);
int gate_shared_descriptor(void);

int __backtrace(void **stack, int max_frame_count);
int __sigaction(int signal_number, const struct sigaction *action, struct sigaction *old_action);

void gate_emit(char kind, int text_count, const char *const *texts);

static int is_forked_child; /* a forked child has none of the probe's threads */
