/* Routes in a different style from the example's: path segments, nested bodies, an action field, a token and a chat.
 * FAULT selects one of the defects below, none (0) or ALL. */
el_val_t str_index_of(el_val_t text, el_val_t part);
#define ALL -1
#define TRUNCATES_MESSAGE 1
#define DELETES_HISTORY_BY_PREFIX 2
#define DELETES_ON_READ 3
#define DELETES_ALL_POSTS 4
#define DELETES_ON_EMPTY_LIST 5
#define DROPS_EDGES_ON_REWRITE 6
#define HAS_FAULT(number) (FAULT == ALL || FAULT == number)

el_val_t reply_unknown_route(void) { return error_reply(404, EL_STR("no such route")); }

el_val_t get_path_segment(el_val_t path, el_val_t index) {
  for (el_val_t skipped = 0; skipped <= index; skipped++) {
    el_val_t slash = str_index_of(path, EL_STR("/"));
    if (slash < 0) { return EL_STR(""); }
    path = str_slice(path, slash + 1, str_len(path));
  }
  el_val_t end = str_index_of(path, EL_STR("/"));
  return end < 0 ? path : str_slice(path, 0, end);
}

el_val_t get_query_parameter(el_val_t query, el_val_t name) {
  el_val_t offset = str_index_of(query, el_str_concat(name, EL_STR("=")));
  return offset < 0 ? EL_STR("") : url_param(el_str_concat(EL_STR("/?"), query), name);
}

el_val_t find_by_label(el_val_t label) { return json_array_get(engram_find_by_label_json(label, 1), 0); }

el_val_t forget_by_label(el_val_t label, el_val_t is_exact) {
  el_val_t hits = engram_search_json(label, 50);
  for (el_val_t index = 0; index < json_array_len(hits); index++) {
    el_val_t hit = json_array_get(hits, index);
    el_val_t hit_label = json_get(hit, EL_STR("label"));
    if (str_eq(hit_label, label) || (!is_exact && str_starts_with(hit_label, label))) {
      mem_forget(json_get(hit, EL_STR("id")));
    }
  }
  return 0;
}

el_val_t handle_chat(el_val_t body) {
  el_val_t room = json_get(body, EL_STR("room_id"));
  el_val_t message = json_get(body, EL_STR("message"));
  if (!str_len(room) || !str_len(message)) { return error_reply(400, EL_STR("a room and a message are required")); }
  el_val_t answer = json_get(http_post_json(EL_STR("http://127.0.0.1:9099/complete"), body), EL_STR("text"));
  if (!str_len(answer)) { return error_reply(502, EL_STR("no answer")); }
  el_val_t label = el_str_concat(EL_STR("history:"), room);
  el_val_t history = json_get(find_by_label(label), EL_STR("content"));
  if (HAS_FAULT(TRUNCATES_MESSAGE)) { message = str_slice(message, 0, 4000); }
  history = json_array_push(str_len(history) ? history : EL_STR("[]"), json_quote(message));
  forget_by_label(label, !HAS_FAULT(DELETES_HISTORY_BY_PREFIX));
  mem_store(json_array_push(history, json_quote(answer)), EL_STR("Conversation"), label, EL_STR(""));
  return saved_reply(room);
}

el_val_t create_thread(el_val_t body) {
  el_val_t subject = json_get(json_get(body, EL_STR("thread")), EL_STR("subject"));
  if (!str_len(subject)) { return error_reply(400, EL_STR("no subject")); }
  return saved_reply(mem_store(subject, EL_STR("Thread"), EL_STR("thread"), EL_STR("")));
}

el_val_t handle_thread(el_val_t method, el_val_t path, el_val_t body) {
  el_val_t id = get_path_segment(path, 2);
  if (!mem_is_type(engram_get_node_json(id), EL_STR("Thread"))) { return reply_unknown_route(); }
  if (str_eq(get_path_segment(path, 3), EL_STR("posts")) && str_eq(method, EL_STR("POST"))) {
    if (!str_len(json_get(body, EL_STR("text")))) { return error_reply(400, EL_STR("text is required")); }
    el_val_t label = el_str_concat(EL_STR("post:"), id);
    return saved_reply(mem_store(json_get(body, EL_STR("text")), EL_STR("Memory"), label, EL_STR("")));
  }
  if (!str_len(get_path_segment(path, 3)) && str_eq(method, EL_STR("DELETE"))) {
    el_val_t label = HAS_FAULT(DELETES_ALL_POSTS) ? EL_STR("post:") : el_str_concat(EL_STR("post:"), id);
    forget_by_label(label, !HAS_FAULT(DELETES_ALL_POSTS));
    mem_forget(id);
    return saved_reply(id);
  }
  return reply_unknown_route();
}

el_val_t handle_rpc(el_val_t body) {
  el_val_t action = json_get(body, EL_STR("action"));
  if (str_eq(action, EL_STR("drop"))) {
    el_val_t ids = json_get(body, EL_STR("ids"));
    if (HAS_FAULT(DELETES_ON_EMPTY_LIST) && !json_array_len(ids)) { forget_by_label(EL_STR("note"), 1); }
    for (el_val_t index = 0; index < json_array_len(ids); index++) { mem_forget(json_array_get(ids, index)); }
    return saved_reply(EL_STR("dropped"));
  }
  if (str_eq(action, EL_STR("rewrite"))) {
    el_val_t id = json_get(body, EL_STR("target"));
    el_val_t original = engram_get_node_json(id);
    el_val_t text = json_get(body, EL_STR("text"));
    if (!mem_exists(original) || !str_len(text)) { return error_reply(404, EL_STR("no such memory")); }
    el_val_t new_id = mem_store(text, EL_STR("Memory"), EL_STR("rewritten"), EL_STR(""));
    if (HAS_FAULT(DROPS_EDGES_ON_REWRITE)) {
      mem_forget(id);
    } else {
      engram_connect(new_id, id, el_from_float(1.0), EL_STR("supersedes"));
    }
    return saved_reply(new_id);
  }
  return error_reply(400, EL_STR("unknown action"));
}

el_val_t dispatch_request(el_val_t method, el_val_t path, el_val_t query, el_val_t body) {
  if (!str_eq(get_path_segment(path, 0), EL_STR("v2"))) { return reply_unknown_route(); }
  el_val_t resource = get_path_segment(path, 1);
  el_val_t is_last_segment = !str_len(get_path_segment(path, 2));
  if (str_eq(method, EL_STR("GET"))) {
    if (!(str_eq(resource, EL_STR("find")) && is_last_segment)) { return reply_unknown_route(); }
    if (HAS_FAULT(DELETES_ON_READ) && str_eq(get_query_parameter(query, EL_STR("view")), EL_STR("tidy"))) {
      mem_forget(json_get(find_by_label(EL_STR("faint")), EL_STR("id")));
    }
    return engram_search_json(get_query_parameter(query, EL_STR("q")), 5);
  }
  if (!str_eq(json_get(body, EL_STR("_auth")), env(EL_STR("TOKEN")))) { return reply_unknown_route(); }
  if (str_eq(resource, EL_STR("threads")) && !is_last_segment) { return handle_thread(method, path, body); }
  if (!is_last_segment || !str_eq(method, EL_STR("POST"))) { return reply_unknown_route(); }
  if (str_eq(resource, EL_STR("threads"))) { return create_thread(body); }
  if (str_eq(resource, EL_STR("chat"))) { return handle_chat(body); }
  if (str_eq(resource, EL_STR("rpc"))) { return handle_rpc(body); }
  if (str_eq(resource, EL_STR("quit"))) { exit_program(!mem_save()); }
  return reply_unknown_route();
}

el_val_t handle_test_request(el_val_t method, el_val_t target, el_val_t body) {
  el_val_t query_offset = str_index_of(target, EL_STR("?"));
  el_val_t path = query_offset < 0 ? target : str_slice(target, 0, query_offset);
  if (str_eq(path, EL_STR("/health")) && str_eq(method, EL_STR("GET"))) { return route_health(); }
  critical_enter();
  el_val_t query = query_offset < 0 ? EL_STR("") : str_slice(target, query_offset + 1, str_len(target));
  el_val_t reply = dispatch_request(method, path, query, body);
  critical_leave();
  return reply;
}
