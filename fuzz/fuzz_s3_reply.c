/* What an S3 server may answer: listings and errors. */
#include "support.h"

#include "s3/objects.h"

#include <string.h>

static void read_listing(const wp_xml *page, bool uploads) {
    wp_objects objects = {0};
    wp_page_marks next = {0};
    wp_error error = {0};
    fuzz_check_error(wp_objects_add_page(page, uploads, "r/", &objects, &next, &error), &error);
    for (size_t i = 0; i < objects.count; i++) {
        const wp_object *object = &objects.items[i];
        FUZZ_REQUIRE(object->size_bytes <= INT64_MAX);
        FUZZ_REQUIRE(!strpbrk(object->tag, "\r\n"));
    }
    wp_objects_free(&objects);
}

/* Whatever text is read must survive being sent back, in XML and in a URL. */
static void send_back(const char *text, wp_arena *arena) {
    const wp_xml *document = NULL;
    wp_buffer written = {0};
    wp_buffer_text(&written, "<A>");
    wp_xml_escape(&written, text);
    wp_buffer_text(&written, "</A>");
    FUZZ_REQUIRE(wp_xml_parse(&written, arena, &document, NULL) == WP_OK);
    FUZZ_REQUIRE(strcmp(wp_xml_text(document, "A"), text) == 0);
    wp_buffer_truncate(&written, 0);
    wp_url_encode(&written, text, true);
    FUZZ_REQUIRE(wp_url_decode(written.data) && strcmp(written.data, text) == 0);
    wp_buffer_free(&written);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const wp_buffer reply = {.data = (char *)data, .size = size};
    const wp_xml *document = NULL;
    wp_arena arena = {0};
    FUZZ_REQUIRE(wp_xml_parse(&reply, &arena, &document, NULL) == WP_OK);
    read_listing(wp_xml_child(document, "ListBucketResult"), false);
    read_listing(wp_xml_child(document, "ListMultipartUploadsResult"), true);
    send_back(wp_xml_text(wp_xml_child(document, "Error"), "Message"), &arena);
    wp_arena_free(&arena);
    return 0;
}
