/* Unlike the example: a fixed port and store, libcurl and OpenSSL, a 200 for unknown paths, and GETs that write. */
#include <stdio.h>
#include <stdlib.h>
#include <openssl/sha.h>
#ifdef HAVE_CURL
#include <curl/curl.h>
#endif
#include "el_runtime.h"

el_val_t create_node(el_val_t content, el_val_t type, el_val_t label) {
  return engram_node_full(content, type, label, el_from_float(0.5), el_from_float(0.5), el_from_float(0.9), EL_STR("Working"), EL_STR(""));
}

el_val_t prune_by_label(el_val_t label, el_val_t keep_count) {
  el_val_t hits = engram_find_by_label_json(label, 500);
  for (el_val_t index = keep_count; index < json_array_len(hits); index++) engram_forget(json_get(json_array_get(hits, index), EL_STR("id")));
  return 0;
}

el_val_t post_request(el_val_t url) {
#ifdef HAVE_CURL
  CURL *curl = curl_easy_init();
  curl_easy_setopt(curl, CURLOPT_URL, (char *)url);
  curl_easy_setopt(curl, CURLOPT_POSTFIELDS, "{\"model\":\"m\",\"input\":\"hello\"}");
  curl_easy_perform(curl);
  curl_easy_cleanup(curl);
#endif
  return 0;
}

el_val_t handle_request(el_val_t method, el_val_t path, el_val_t body) {
  if (str_eq(path, EL_STR("/health"))) {
    post_request(EL_STR("https://llm.invalid/v1/messages"));
    return json_set(EL_STR("{\"status\":\"alive\"}"), EL_STR("nodes"), json_quote(int_to_str(engram_node_count())));
  }
  if (str_eq(path, EL_STR("/api/safety-contact"))) {
    el_val_t contact = fs_read(el_str_concat(env(EL_STR("HOME")), EL_STR("/.neuron/safety-contact.json")));
    return str_len(contact) ? contact : EL_STR("{\"configured\":false}");
  }
  if (str_eq(path, EL_STR("/api/visit"))) {
    return json_quote(create_node(EL_STR("visited"), EL_STR("Memory"), EL_STR("visit")));
  }
  if (str_eq(path, EL_STR("/api/tidy"))) {
    prune_by_label(EL_STR("nothing-has-this-label-yet"), 0);
    return EL_STR("{\"ok\":true}");
  }
  if (str_eq(path, EL_STR("/api/mark"))) {
    fclose(fopen("marked", "w"));
    return EL_STR("{\"ok\":true}");
  }
  if (str_eq(path, EL_STR("/api/bye"))) abort();
  if (str_eq(method, EL_STR("POST")) && str_eq(path, EL_STR("/api/chat"))) return EL_STR("{\"reply\":\"hi\"}");
  if (str_eq(path, EL_STR("/api/about"))) return json_set(EL_STR("{\"name\":\"other\"}"), EL_STR("request"), json_quote(uuid_v4()));
  return EL_STR("{\"message\":\"nothing here\"}");
}

int main(void) {
  unsigned char digest[SHA256_DIGEST_LENGTH];
  SHA256((const unsigned char *)"", 0, digest);
  el_val_t store_path = el_str_concat(env(EL_STR("HOME")), EL_STR("/.neuron/graph/memories.json"));
  if (fs_exists(store_path)) engram_load(store_path);
  if (str_eq(env(EL_STR("SOUL_CGI_ID")), EL_STR("ntn-genesis")) && engram_node_count() == 0)
    create_node(EL_STR("I am another soul."), EL_STR("Identity"), EL_STR("self"));
  el_val_t embedder_url = env(EL_STR("SOUL_EMBEDDING_URL"));
  post_request(str_len(embedder_url) ? embedder_url : EL_STR("http://vectors.test:9000/v1/embeddings"));
  post_request(EL_STR("http://localhost:7771/hello"));
  prune_by_label(EL_STR("soul:boot_count"), 0);
  create_node(EL_STR("soul:boot_count:1"), EL_STR("Memory"), EL_STR("soul:boot_count"));
  create_node(EL_STR("Awake."), EL_STR("InternalStateEvent"), EL_STR("awake"));
  prune_by_label(EL_STR("awake"), 25);
  /* booted */
  http_serve_async(7770, EL_STR("handle_request"));
  while (1) sleep_ms(60000);
}
