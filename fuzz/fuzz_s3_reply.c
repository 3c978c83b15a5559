/* What an S3 server may answer: listings and errors. */
#include "support.h"

#include "s3/objects.h"
#include "s3/xml.h"

#include <string.h>

static void read_listing(const wp_buffer *page, bool uploads) {
    wp_objects objects = {0};
    wp_page_marks next = {0};
    wp_error error = {0};
    fuzz_check_error(wp_objects_parse(page, uploads, "r/", &objects, &next, &error), &error);
    for (size_t i = 0; i < objects.count; i++) {
        const wp_object *object = &objects.items[i];
        FUZZ_REQUIRE(strlen(object->name) < page->size && object->size_bytes <= INT64_MAX);
        FUZZ_REQUIRE(!strpbrk(object->tag, "\r\n"));
    }
    wp_objects_free(&objects);
    wp_buffer_free(&next.first);
    wp_buffer_free(&next.second);
}

/* Whatever text is read must survive being sent back, in XML and in a URL. */
static void read_error(const wp_buffer *reply) {
    wp_xml root;
    wp_buffer text = {0};
    wp_buffer written = {0};
    wp_buffer again = {0};
    if (wp_xml_child(wp_xml_document(reply), "Error", &root) &&
        wp_xml_text(root, "Message", &text) && text.size) {
        wp_buffer_text(&written, "<A>");
        wp_xml_escape(&written, text.data);
        wp_buffer_text(&written, "</A>");
        FUZZ_REQUIRE(wp_xml_text(wp_xml_document(&written), "A", &again));
        FUZZ_REQUIRE(again.size == text.size && strcmp(again.data, text.data) == 0);
        wp_buffer_truncate(&written, 0);
        wp_url_encode(&written, text.data, true);
        FUZZ_REQUIRE(wp_url_decode(written.data) && strcmp(written.data, text.data) == 0);
    }
    wp_buffer_free(&text);
    wp_buffer_free(&written);
    wp_buffer_free(&again);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const wp_buffer reply = {.data = (char *)data, .size = size};
    read_listing(&reply, false);
    read_listing(&reply, true);
    read_error(&reply);
    return 0;
}
