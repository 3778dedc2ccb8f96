/* The example soul, written directly in C in the shape that the El compiler emits. See ../README.md. */
#include <stdint.h>
#include <stdlib.h>
#include "el_runtime.h"

el_val_t env_or(el_val_t name, el_val_t otherwise);
el_val_t switched_on(el_val_t name);
el_val_t between(el_val_t number, el_val_t low, el_val_t high);
el_val_t after(el_val_t text, el_val_t prefix);
el_val_t with_text(el_val_t object, el_val_t key, el_val_t text);
el_val_t ok_reply(el_val_t id);
el_val_t error_reply(el_val_t status, el_val_t reason);
el_val_t refuse_to_start(el_val_t reason);
el_val_t mem_store(el_val_t content, el_val_t node_type, el_val_t label, el_val_t tags);
el_val_t mem_forget(el_val_t node_id);
el_val_t mem_is_remote(void);
el_val_t mem_save(void);
el_val_t mem_exists(el_val_t node);
el_val_t mem_is_type(el_val_t node, el_val_t node_type);
el_val_t mem_is_protected(el_val_t node);
el_val_t mem_is_bookkeeping(el_val_t node);
el_val_t mem_is_hidden(el_val_t node);
el_val_t mem_state(el_val_t node_id);
el_val_t genesis_seed(el_val_t self_id, el_val_t node_type, el_val_t label, el_val_t content);
el_val_t genesis(void);
el_val_t mem_open(void);
el_val_t mem_boot_count_inc(void);
el_val_t emit_session_start_event(void);
el_val_t heartbeat(el_val_t beat);
el_val_t awareness_loop(void);
el_val_t soul_shutdown(void);
el_val_t route_health(void);
el_val_t route_safety_contact(void);
el_val_t route_recall(el_val_t query);
el_val_t route_memory_get(el_val_t id);
el_val_t route_keyed_get(el_val_t label);
el_val_t route_history(el_val_t target);
el_val_t saved_reply(el_val_t id);
el_val_t route_memory_create(el_val_t body);
el_val_t change_refusal(el_val_t node);
el_val_t route_memory_update(el_val_t body);
el_val_t route_memory_delete(el_val_t id);
el_val_t route_memory_forget(el_val_t id);
el_val_t record_put(el_val_t name, el_val_t body);
el_val_t session_create(el_val_t body);
el_val_t session_delete(el_val_t session_id);
el_val_t handle_read(el_val_t path, el_val_t target);
el_val_t handle_write(el_val_t request, el_val_t body);
el_val_t handle_request(el_val_t method, el_val_t target, el_val_t body);

el_val_t snapshot_path;
el_val_t engram_url;
el_val_t boot_count;
el_val_t pending;

el_val_t env_or(el_val_t name, el_val_t otherwise) {
  el_val_t value = env(name);
  return ({ el_val_t _if_result = 0; if (str_eq(value, EL_STR(""))) { _if_result = otherwise; } else { _if_result = value; } _if_result; });
  return 0;
}

el_val_t switched_on(el_val_t name) {
  return !str_eq(env(name), EL_STR("0"));
  return 0;
}

el_val_t between(el_val_t number, el_val_t low, el_val_t high) {
  if (number < low) {
    return low;
  }
  if (number > high) {
    return high;
  }
  return number;
  return 0;
}

el_val_t after(el_val_t text, el_val_t prefix) {
  return str_slice(text, str_len(prefix), str_len(text));
  return 0;
}

el_val_t with_text(el_val_t object, el_val_t key, el_val_t text) {
  return json_set(object, key, json_quote(text));
  return 0;
}

el_val_t ok_reply(el_val_t id) {
  return with_text(EL_STR("{\"ok\":true}"), EL_STR("id"), id);
  return 0;
}

el_val_t error_reply(el_val_t status, el_val_t reason) {
  http_set_status(status);
  return with_text(EL_STR("{}"), EL_STR("error"), reason);
  return 0;
}

el_val_t refuse_to_start(el_val_t reason) {
  eprintln(el_str_concat(el_str_concat(el_str_concat(EL_STR("soul: not starting: "), snapshot_path), EL_STR(" ")), reason));
  exit_program(1);
  return 0;
}

/* ---- memory ---- */

el_val_t mem_store(el_val_t content, el_val_t node_type, el_val_t label, el_val_t tags) {
  return engram_node_full(content, node_type, label, el_from_float(0.5), el_from_float(0.5), el_from_float(0.9), EL_STR("Working"), tags);
  return 0;
}

el_val_t mem_forget(el_val_t node_id) {
  engram_forget(node_id);
  return 0;
}

/* With ENGRAM_URL set, that server owns the snapshot and this soul only reads it. */
el_val_t mem_is_remote(void) {
  return !str_eq(engram_url, EL_STR(""));
  return 0;
}

el_val_t mem_save(void) {
  return (mem_is_remote() || engram_save(snapshot_path));
  return 0;
}

el_val_t mem_exists(el_val_t node) {
  return !str_eq(json_get(node, EL_STR("id")), EL_STR(""));
  return 0;
}

el_val_t mem_is_type(el_val_t node, el_val_t node_type) {
  return str_eq(json_get(node, EL_STR("node_type")), node_type);
  return 0;
}

el_val_t mem_is_protected(el_val_t node) {
  return (mem_is_type(node, EL_STR("Identity")) || mem_is_type(node, EL_STR("Value")));
  return 0;
}

el_val_t mem_is_bookkeeping(el_val_t node) {
  return ((mem_is_type(node, EL_STR("Tombstone")) || mem_is_type(node, EL_STR("Telemetry"))) || mem_is_type(node, EL_STR("InternalStateEvent")));
  return 0;
}

/* The exposure filter. */
el_val_t mem_is_hidden(el_val_t node) {
  return (switched_on(EL_STR("SOUL_EXPOSURE_FILTER")) && str_contains(json_get(node, EL_STR("tags")), EL_STR("private")));
  return 0;
}

el_val_t mem_state(el_val_t node_id) {
  if (json_array_len(engram_edges_to_json(node_id, EL_STR("tombstones"))) > 0) {
    return EL_STR("deleted");
  }
  if (json_array_len(engram_edges_to_json(node_id, EL_STR("supersedes"))) > 0) {
    return EL_STR("superseded");
  }
  return EL_STR("current");
  return 0;
}

/* ---- boot ---- */

el_val_t genesis_seed(el_val_t self_id, el_val_t node_type, el_val_t label, el_val_t content) {
  el_val_t id = engram_node_full(content, node_type, label, el_from_float(0.9), el_from_float(1.0), el_from_float(1.0), EL_STR("Core"), EL_STR("core"));
  if (!str_eq(self_id, EL_STR(""))) {
    engram_connect(self_id, id, el_from_float(0.9), EL_STR("holds"));
  }
  return id;
  return 0;
}

el_val_t genesis(void) {
  el_val_t identity = env_or(EL_STR("SOUL_IDENTITY"), EL_STR("I am an assistant with a long memory."));
  el_val_t self_id = genesis_seed(EL_STR(""), EL_STR("Identity"), EL_STR("soul:self"), identity);
  genesis_seed(self_id, EL_STR("Identity"), EL_STR("soul:purpose"), EL_STR("I help people carry long projects forward by remembering what they decided and why."));
  genesis_seed(self_id, EL_STR("Identity"), EL_STR("soul:nature"), EL_STR("I am software, and I say so whenever someone asks."));
  genesis_seed(self_id, EL_STR("Value"), EL_STR("soul:value:honesty"), EL_STR("I tell the truth, including the parts that are unwelcome."));
  genesis_seed(self_id, EL_STR("Value"), EL_STR("soul:value:care"), EL_STR("A person's safety comes before finishing the task."));
  genesis_seed(self_id, EL_STR("Value"), EL_STR("soul:value:stewardship"), EL_STR("Memories are held in trust. I never discard one unless its owner asks."));
  return 0;
}

el_val_t mem_open(void) {
  el_val_t locked = fs_try_lock(el_str_concat(snapshot_path, EL_STR(".lock")));
  if (locked == 0) {
    refuse_to_start(EL_STR("is in use by another instance"));
  }
  if (locked < 0) {
    refuse_to_start(EL_STR("cannot be locked; is its folder writable?"));
  }
  if (fs_exists(snapshot_path) && !engram_load(snapshot_path)) {
    refuse_to_start(EL_STR("exists but did not load; it was left as it is"));
  }
  if (((engram_node_count() == 0) && !mem_is_remote()) && str_eq(env(EL_STR("SOUL_CGI_ID")), EL_STR("ntn-genesis"))) {
    genesis();
  }
  return 0;
}

/* This and the next function rely on the runtime's promise that a read by label is exact. */
el_val_t mem_boot_count_inc(void) {
  el_val_t counters = engram_find_by_label_json(EL_STR("soul:boot_count"), 50);
  el_val_t last = json_get(json_array_get(counters, 0), EL_STR("content"));
  el_val_t count = (between(str_to_int(after(last, EL_STR("soul:boot_count:"))), 0, 1000000000) + 1);
  el_val_t total = json_array_len(counters);
  el_val_t i = 0;
  while (i < total) {
    el_val_t old_id = json_get(json_array_get(counters, i), EL_STR("id"));
    mem_forget(old_id);
    if (mem_is_remote()) {
      http_delete_json(el_str_concat(el_str_concat(engram_url, EL_STR("/api/nodes/")), old_id), EL_STR("{}"));
    }
    i = (i + 1);
  }
  el_val_t id = mem_store(el_str_concat(EL_STR("soul:boot_count:"), int_to_str(count)), EL_STR("Memory"), EL_STR("soul:boot_count"), EL_STR(""));
  if (mem_is_remote()) {
    http_post_json(el_str_concat(engram_url, EL_STR("/api/nodes")), engram_get_node_json(id));
  }
  return count;
  return 0;
}

el_val_t emit_session_start_event(void) {
  mem_store(el_str_concat(EL_STR("Woke for boot "), int_to_str(boot_count)), EL_STR("InternalStateEvent"), EL_STR("session-start"), EL_STR(""));
  el_val_t events = engram_find_by_label_json(EL_STR("session-start"), 200);
  el_val_t total = json_array_len(events);
  el_val_t i = 10;
  while (i < total) {
    mem_forget(json_get(json_array_get(events, i), EL_STR("id")));
    i = (i + 1);
  }
  return 0;
}

el_val_t heartbeat(el_val_t beat) {
  el_val_t stats = engram_act_stats_json();
  el_val_t pruned = engram_prune_telemetry(172800000);
  el_val_t hourly = ((beat % 60) == 0);
  if (hourly) {
    mem_store(stats, EL_STR("Telemetry"), EL_STR("telemetry:heartbeat"), EL_STR(""));
  }
  if (hourly || (pruned > 0)) {
    mem_save();
  }
  return 0;
}

/* Five times a second it looks for work, and once a minute it beats. */
el_val_t awareness_loop(void) {
  el_val_t beat = 0;
  el_val_t last_beat = time_now();
  while (1) {
    sleep_ms(200);
    el_val_t mark = el_arena_push();
    critical_enter();
    pending = json_array_len(engram_search_json(EL_STR("inbox:pending"), 5));
    el_val_t since = (time_now() - last_beat);
    if ((since >= 59900) || (since < 0)) {
      last_beat = (last_beat + since);
      beat = (beat + 1);
      heartbeat(beat);
    }
    critical_leave();
    el_arena_pop(mark);
  }
  return 0;
}

el_val_t soul_shutdown(void) {
  critical_enter();
  exit_program(!mem_save());
  return 0;
}

/* ---- reads ---- */

el_val_t route_health(void) {
  el_val_t reply = json_set(EL_STR("{\"status\":\"alive\"}"), EL_STR("boot"), int_to_str(boot_count));
  reply = json_set(reply, EL_STR("pending"), int_to_str(pending));
  return json_set(reply, EL_STR("nodes"), int_to_str(engram_node_count()));
  return 0;
}

el_val_t route_safety_contact(void) {
  el_val_t contact = fs_read(el_str_concat(env(EL_STR("HOME")), EL_STR("/.neuron/safety-contact.json")));
  if (str_eq(json_get(contact, EL_STR("contact_value")), EL_STR(""))) {
    return error_reply(503, EL_STR("no safety contact is set"));
  }
  return contact;
  return 0;
}

el_val_t route_recall(el_val_t query) {
  el_val_t hits = engram_recall_json(query, 50);
  el_val_t total = json_array_len(hits);
  el_val_t shown = EL_STR("[]");
  el_val_t count = 0;
  el_val_t i = 0;
  while ((i < total) && (count < 10)) {
    el_val_t hit = json_array_get(hits, i);
    el_val_t id = json_get(hit, EL_STR("id"));
    if ((!mem_is_hidden(hit) && !mem_is_bookkeeping(hit)) && str_eq(mem_state(id), EL_STR("current"))) {
      /* Write-back: the best answers rank a little higher next time. */
      if ((count < 3) && switched_on(EL_STR("SOUL_WRITE_BACK"))) {
        engram_strengthen(id);
      }
      shown = json_array_push(shown, hit);
      count = (count + 1);
    }
    i = (i + 1);
  }
  return shown;
  return 0;
}

el_val_t route_memory_get(el_val_t id) {
  el_val_t node = engram_get_node_json(id);
  if (!mem_exists(node) || mem_is_hidden(node)) {
    return error_reply(404, EL_STR("no such memory"));
  }
  return json_set(with_text(EL_STR("{}"), EL_STR("state"), mem_state(id)), EL_STR("node"), node);
  return 0;
}

el_val_t route_keyed_get(el_val_t label) {
  el_val_t node = json_array_get(engram_find_by_label_json(label, 1), 0);
  if (!mem_exists(node) || mem_is_hidden(node)) {
    return error_reply(404, el_str_concat(EL_STR("nothing is stored as "), label));
  }
  return node;
  return 0;
}

/* Newest first. The reply says how far back the history goes, so that a page is never taken for the whole. */
el_val_t route_history(el_val_t target) {
  el_val_t total = engram_node_count();
  el_val_t offset = between(str_to_int(url_param(target, EL_STR("offset"))), 0, total);
  el_val_t asked = str_to_int(url_param(target, EL_STR("limit")));
  el_val_t limit = between(({ el_val_t _if_result = 0; if (asked > 0) { _if_result = asked; } else { _if_result = 20; } _if_result; }), 1, 100);
  el_val_t end = between((offset + limit), 0, total);
  el_val_t page = EL_STR("[]");
  while (offset < end) {
    offset = (offset + 1);
    el_val_t node = json_array_get(engram_scan_nodes_json(1, (total - offset)), 0);
    if (mem_exists(node) && !mem_is_hidden(node)) {
      page = json_array_push(page, node);
    }
  }
  el_val_t reply = ({ el_val_t _if_result = 0; if (end < total) { _if_result = EL_STR("{\"more\":true}"); } else { _if_result = EL_STR("{\"more\":false}"); } _if_result; });
  reply = json_set(reply, EL_STR("oldest_offset"), int_to_str((total - 1)));
  return json_set(reply, EL_STR("nodes"), page);
  return 0;
}

/* ---- writes ---- */

/* A write is acknowledged only once it is on disk. */
el_val_t saved_reply(el_val_t id) {
  if (!mem_save()) {
    return error_reply(500, EL_STR("the change could not be saved"));
  }
  return ok_reply(id);
  return 0;
}

el_val_t route_memory_create(el_val_t body) {
  el_val_t content = json_get(body, EL_STR("content"));
  if (str_eq(content, EL_STR(""))) {
    return error_reply(400, EL_STR("content is required"));
  }
  return saved_reply(mem_store(content, EL_STR("Memory"), EL_STR("note"), json_get(body, EL_STR("tags"))));
  return 0;
}

/* The error reply if this node may not be updated, deleted or forgotten; else "". */
el_val_t change_refusal(el_val_t node) {
  if (!mem_exists(node)) {
    return error_reply(404, EL_STR("no such memory"));
  }
  if (mem_is_protected(node)) {
    return error_reply(403, EL_STR("identity and values are protected"));
  }
  return EL_STR("");
  return 0;
}

el_val_t route_memory_update(el_val_t body) {
  el_val_t id = json_get(body, EL_STR("id"));
  el_val_t original = engram_get_node_json(id);
  el_val_t refusal = change_refusal(original);
  if (!str_eq(refusal, EL_STR(""))) {
    return refusal;
  }
  el_val_t content = json_get(body, EL_STR("content"));
  if (str_eq(content, EL_STR(""))) {
    return error_reply(400, EL_STR("content is required"));
  }
  el_val_t new_id = mem_store(content, EL_STR("Memory"), EL_STR("note"), json_get(original, EL_STR("tags")));
  engram_connect(new_id, id, el_from_float(1.0), EL_STR("supersedes"));
  return saved_reply(new_id);
  return 0;
}

el_val_t route_memory_delete(el_val_t id) {
  el_val_t refusal = change_refusal(engram_get_node_json(id));
  if (!str_eq(refusal, EL_STR(""))) {
    return refusal;
  }
  el_val_t tombstone = mem_store(id, EL_STR("Tombstone"), EL_STR("tombstone"), EL_STR(""));
  engram_connect(tombstone, id, el_from_float(1.0), EL_STR("tombstones"));
  return saved_reply(tombstone);
  return 0;
}

el_val_t route_memory_forget(el_val_t id) {
  el_val_t refusal = change_refusal(engram_get_node_json(id));
  if (!str_eq(refusal, EL_STR(""))) {
    return refusal;
  }
  mem_forget(id);
  return saved_reply(id);
  return 0;
}

/* A search also finds memories that only quote the key, so each hit is checked before it goes. */
el_val_t record_put(el_val_t name, el_val_t body) {
  el_val_t value = json_get(body, EL_STR("value"));
  if (str_eq(name, EL_STR("")) || str_eq(value, EL_STR(""))) {
    return error_reply(400, EL_STR("a name and a value are required"));
  }
  el_val_t key = el_str_concat(EL_STR("record:"), name);
  el_val_t hits = engram_search_json(key, 20);
  el_val_t i = 0;
  while (i < json_array_len(hits)) {
    el_val_t hit = json_array_get(hits, i);
    if (str_eq(json_get(hit, EL_STR("label")), key)) {
      mem_forget(json_get(hit, EL_STR("id")));
    }
    i = (i + 1);
  }
  return saved_reply(mem_store(value, EL_STR("Record"), key, EL_STR("")));
  return 0;
}

el_val_t session_create(el_val_t body) {
  el_val_t title = json_get(body, EL_STR("title"));
  if (str_eq(title, EL_STR(""))) {
    return error_reply(400, EL_STR("title is required"));
  }
  el_val_t session_id = uuid_v4();
  mem_store(title, EL_STR("Conversation"), el_str_concat(EL_STR("session:"), session_id), EL_STR(""));
  return saved_reply(session_id);
  return 0;
}

el_val_t session_delete(el_val_t session_id) {
  el_val_t key = el_str_concat(EL_STR("session:"), session_id);
  el_val_t hits = engram_search_json(key, 20);
  el_val_t deleted = 0;
  el_val_t i = 0;
  while (i < json_array_len(hits)) {
    el_val_t hit = json_array_get(hits, i);
    if (str_eq(json_get(hit, EL_STR("label")), key)) {
      mem_forget(json_get(hit, EL_STR("id")));
      deleted = (deleted + 1);
    }
    i = (i + 1);
  }
  if (deleted == 0) {
    return error_reply(404, EL_STR("no such session"));
  }
  return saved_reply(session_id);
  return 0;
}

/* ---- routing ---- */

el_val_t handle_read(el_val_t path, el_val_t target) {
  if (str_eq(path, EL_STR("/health"))) {
    return route_health();
  }
  if (str_eq(path, EL_STR("/api/safety-contact"))) {
    return route_safety_contact();
  }
  if (str_eq(path, EL_STR("/api/self"))) {
    return route_keyed_get(EL_STR("soul:self"));
  }
  if (str_eq(path, EL_STR("/api/neuron/recall"))) {
    return route_recall(url_param(target, EL_STR("query")));
  }
  if (str_eq(path, EL_STR("/api/history"))) {
    return route_history(target);
  }
  if (str_starts_with(path, EL_STR("/api/neuron/memory/"))) {
    return route_memory_get(after(path, EL_STR("/api/neuron/memory/")));
  }
  if (str_starts_with(path, EL_STR("/api/records/"))) {
    return route_keyed_get(el_str_concat(EL_STR("record:"), after(path, EL_STR("/api/records/"))));
  }
  if (str_starts_with(path, EL_STR("/api/sessions/"))) {
    return route_keyed_get(el_str_concat(EL_STR("session:"), after(path, EL_STR("/api/sessions/"))));
  }
  return error_reply(404, EL_STR("no such route"));
  return 0;
}

el_val_t handle_write(el_val_t request, el_val_t body) {
  if (str_eq(request, EL_STR("POST /api/neuron/memory"))) {
    return route_memory_create(body);
  }
  if (str_eq(request, EL_STR("POST /api/neuron/memory/update"))) {
    return route_memory_update(body);
  }
  if (str_eq(request, EL_STR("POST /api/neuron/memory/delete"))) {
    return route_memory_delete(json_get(body, EL_STR("id")));
  }
  if (str_eq(request, EL_STR("POST /api/neuron/memory/forget"))) {
    return route_memory_forget(json_get(body, EL_STR("id")));
  }
  if (str_starts_with(request, EL_STR("PUT /api/records/"))) {
    return record_put(after(request, EL_STR("PUT /api/records/")), body);
  }
  if (str_eq(request, EL_STR("POST /api/sessions"))) {
    return session_create(body);
  }
  if (str_starts_with(request, EL_STR("DELETE /api/sessions/"))) {
    return session_delete(after(request, EL_STR("DELETE /api/sessions/")));
  }
  return error_reply(404, EL_STR("no such route"));
  return 0;
}

el_val_t handle_request(el_val_t method, el_val_t target, el_val_t body) {
  el_val_t path = url_path(target);
  if (str_eq(method, EL_STR("GET"))) {
    return handle_read(path, target);
  }
  if (mem_is_remote()) {
    return error_reply(405, EL_STR("this instance only reads; write to the engram server"));
  }
  critical_enter();
  el_val_t reply = handle_write(el_str_concat(el_str_concat(method, EL_STR(" ")), path), body);
  critical_leave();
  return reply;
  return 0;
}

int main(int _argc, char** _argv) {
  (void)_argc;
  (void)_argv;
  snapshot_path = env_or(EL_STR("SOUL_ENGRAM_PATH"), el_str_concat(env(EL_STR("HOME")), EL_STR("/.neuron/engram/snapshot.json")));
  engram_url = env(EL_STR("ENGRAM_URL"));
  mem_open();
  boot_count = mem_boot_count_inc();
  emit_session_start_event();
  /* booted */
  if (!mem_save()) {
    refuse_to_start(EL_STR("cannot be saved"));
  }
  on_terminate(EL_STR("soul_shutdown"));
  http_serve_async(str_to_int(env_or(EL_STR("NEURON_PORT"), EL_STR("7770"))), EL_STR("handle_request"));
  awareness_loop();
  return 0;
}
