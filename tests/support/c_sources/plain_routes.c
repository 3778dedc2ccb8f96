/* Routes that are matched in plain C, so no traced builtin reveals what a request is compared with.
 * With FAULT, the shred route deletes the first jot instead of the requested one. */
#include <stdio.h>
el_val_t untraced_lookup(el_val_t object, el_val_t key);

static el_val_t get_field(const char *body, const char *quoted_name) {
  static __thread char name[32];
  sscanf(quoted_name, "\"%31[^\"]", name);
  return strstr(body, quoted_name) ? untraced_lookup(EL_STR(body), EL_STR(name)) : EL_STR("");
}

static el_val_t create_jot(const char *body) {
  el_val_t words = get_field(body, "\"words\"");
  if (!*EL_CSTR(words)) { return error_reply(400, EL_STR("no words")); }
  return saved_reply(mem_store(words, EL_STR("Memory"), EL_STR("jot"), EL_STR("")));
}

static el_val_t shred_jot(const char *id) {
  if (!mem_exists(engram_get_node_json(EL_STR(id)))) { return error_reply(404, EL_STR("no such jot")); }
  el_val_t deleted_id = EL_STR(id);
  if (FAULT) { deleted_id = json_get(json_array_get(engram_find_by_label_json(EL_STR("jot"), 1), 0), EL_STR("id")); }
  mem_forget(deleted_id);
  return saved_reply(EL_STR(id));
}

el_val_t handle_test_request(el_val_t method, el_val_t target, el_val_t body) {
  const char *path = EL_CSTR(target);
  int is_post = !strcmp(EL_CSTR(method), "POST");
  char id[80];
  char suffix[16];
  if (!strcmp(EL_CSTR(method), "GET") && !strcmp(path, "/health")) { return route_health(); }
  if (is_post && !strcmp(path, "/jots")) { return create_jot(EL_CSTR(body)); }
  if (is_post && !strncmp(path, "/jots/", 6) && sscanf(path + 6, "%79[^/]%15s", id, suffix) == 2
      && !strcmp(suffix, "/shred")) {
    return shred_jot(id);
  }
  return error_reply(404, EL_STR("no such route"));
}
