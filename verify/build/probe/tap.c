/* The tap on the soul's calls of builtins. build/instrument.py generates a wrapper for each tapped builtin, which calls
 * these functions. runner/tap.py maps the letters of the events to their types.
 *
 * Invariants:
 * - This file is compiled apart from the probe, after the runtime's own header. So it includes no header, calls libc
 *   by __builtin_ names, and prefixes every file-scope name with `gate`.
 * - A wrapper passes its arguments and its result through unchanged. */

void gate_emit(char kind, int text_count, const char *const *texts);
void gate_trace_call(char kind, const char *builtin);
void gate_trace_comparison(const char *builtin, long long first_argument, long long second_argument);
void gate_record_call_site(void *caller);
int gate_enter_call(const char *name);
void gate_leave_call(int *slot);
extern int gate_is_tracing_comparisons;
long long gate_count(void);
const char *gate_node(long long id);

#define GATE_EMIT(kind, ...) \
    gate_emit(kind, sizeof((const char *[]){__VA_ARGS__}) / sizeof(char *), (const char *[]){__VA_ARGS__})

#define GATE_MIN_POINTER_VALUE 4096
#define GATE_SLOT_COUNT 1024 /* in each table that suppresses repeated events */
#define GATE_FNV_PRIME 1099511628211ULL

/* Return `value` as a string. El passes a small number for an absent string. */
static const char *gate_text(long long value) { return value < GATE_MIN_POINTER_VALUE ? "" : (const char *)value; }

/* Copy `text`, since the next builtin may reuse the buffer or the arena that holds it. */
static char *gate_copy(const char *text) { return __builtin_strdup(text); }

/* A forget on another thread lowers the node count too, so a decrease is attributed to a builtin only if no forget
 * overlapped its call. */
static long long gate_forgets_begun;
static long long gate_forgets_ended;
#define GATE_ADD(counter, amount) __atomic_add_fetch(&(counter), amount, __ATOMIC_SEQ_CST)

/* Report a decrease of the node count during a call of `builtin`. */
static void gate_check_count(const char *builtin, long long count_before, long long forgets_ended_before) {
    long long decrease = count_before - gate_count();
    if (decrease <= 0 || GATE_ADD(gate_forgets_begun, 0) != forgets_ended_before) return;
    char decrease_text[24];
    __builtin_snprintf(decrease_text, sizeof decrease_text, "%lld", decrease);
    GATE_EMIT('D', builtin, decrease_text);
}

/* Report a forget: the id, the node before and after the call, and whether the node count decreased.
 * Free `id` and `node_before`. */
static void gate_forgot(char *id, char *node_before, long long count_before) {
    int has_count_decreased = gate_count() < count_before;
    GATE_EMIT('F', id, node_before, gate_node((long long)id), has_count_decreased ? "fewer" : "");
    GATE_ADD(gate_forgets_ended, 1);
    __builtin_free(id);
    __builtin_free(node_before);
}

/* A loop may repeat a search five times a second, so one is reported only if its query or its hits are new. */
typedef struct {
    unsigned long long query_hash;
    unsigned long long hits_hash;
} GateSearch;

static GateSearch gate_searches[GATE_SLOT_COUNT];

/* Extend the FNV-1a hash `hash` with `text`. */
static unsigned long long gate_hash(unsigned long long hash, const char *text) {
    while (*text) hash = (hash ^ (unsigned char)*text++) * GATE_FNV_PRIME;
    return hash;
}

/* Report the start of a search. Return the entry to pass to gate_searched. */
static GateSearch *gate_searching(const char *builtin, const char *query, void *caller) {
    unsigned long long query_hash = gate_hash(gate_hash((unsigned long long)caller, builtin), query);
    GateSearch *entry = &gate_searches[query_hash % GATE_SLOT_COUNT];
    if (entry->query_hash != query_hash) {
        *entry = (GateSearch){query_hash, 0};
        GATE_EMIT('S', builtin, query);
    }
    return entry;
}

/* Report the hits of a search by their ids alone, since `result_json` can be megabytes. */
static void gate_searched(GateSearch *entry, const char *builtin, const char *query, const char *result_json) {
    char *ids = __builtin_malloc(__builtin_strlen(result_json) + 1);
    char *end = ids;
    const char *cursor = result_json;
    while ((cursor = __builtin_strstr(cursor, "\"id\""))) {
        cursor += sizeof "\"id\"" - 1;
        cursor += __builtin_strspn(cursor, " :\"");
        unsigned long length = __builtin_strcspn(cursor, "\",}");
        __builtin_memcpy(end, cursor, length);
        end += length;
        *end++ = '\n';
    }
    *end = 0;
    unsigned long long hits_hash = gate_hash(1, ids);
    if (entry->hits_hash != hits_hash) {
        entry->hits_hash = hits_hash;
        GATE_EMIT('R', builtin, query, ids);
    }
    __builtin_free(ids);
}

/* Report, once for each call site, a call of a builtin that deletes or overwrites. */
static void gate_reached(const char *builtin, void *caller) {
    static void *reported_callers[GATE_SLOT_COUNT];
    void **entry = &reported_callers[(unsigned long long)caller % GATE_SLOT_COUNT];
    if (*entry != caller) {
        *entry = caller;
        GATE_EMIT('W', builtin);
    }
}
