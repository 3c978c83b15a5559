#include "s3/xml.h"

#include "base/error.h"

#include <expat.h>
#include <limits.h>
#include <string.h>

struct wp_xml {
    const char *name;
    const char *text;
    wp_xml *parent;
    wp_xml *first_child;
    wp_xml *last_child;
    wp_xml *next;
};

typedef struct parsing {
    wp_arena *arena;
    wp_xml *open;   /* NULL once memory has run out */
    wp_buffer text; /* since the last opening tag */
} parsing;

static void on_start(void *context, const char *name, const char **attributes) {
    (void)attributes;
    parsing *job = context;
    wp_xml *parent = job->open;
    wp_xml *child = parent ? wp_arena_allocate(job->arena, 1, sizeof *child) : NULL;
    job->open = child && (child->name = wp_arena_text(job->arena, name)) ? child : NULL;
    if (job->open) {
        child->parent = parent;
        *(parent->last_child ? &parent->last_child->next : &parent->first_child) = child;
        parent->last_child = child;
    }
    wp_buffer_truncate(&job->text, 0);
}

static void on_text(void *context, const char *text, int size) {
    wp_buffer_add(&((parsing *)context)->text, text, (size_t)size);
}

static void on_end(void *context, const char *name) {
    (void)name;
    parsing *job = context;
    wp_xml *ended = job->open;
    if (ended) {
        ended->text =
            ended->first_child ? "" : wp_arena_text(job->arena, wp_buffer_string(&job->text));
        job->open = ended->text ? ended->parent : NULL;
    }
}

wp_status wp_xml_parse(const wp_buffer *bytes, wp_arena *arena, const wp_xml **document,
                       wp_error *error) {
    /* A server that is busy sends white space ahead of the declaration. */
    size_t start = 0;
    while (start < bytes->size && (unsigned char)bytes->data[start] <= ' ') {
        start++;
    }
    parsing job = {arena, .open = wp_arena_allocate(arena, 1, sizeof(wp_xml))};
    XML_Parser parser = XML_ParserCreate(NULL);
    enum XML_Error result = XML_ERROR_NO_MEMORY;
    if (parser) {
        XML_SetUserData(parser, &job);
        XML_SetElementHandler(parser, on_start, on_end);
        XML_SetCharacterDataHandler(parser, on_text);
        int size = bytes->size <= INT_MAX ? (int)(bytes->size - start) : 0;
        (void)XML_Parse(parser, wp_buffer_string(bytes) + start, size, XML_TRUE);
        result = XML_GetErrorCode(parser);
        XML_ParserFree(parser);
    }
    bool had_memory = job.open && !job.text.failed && result != XML_ERROR_NO_MEMORY;
    wp_buffer_free(&job.text);
    *document = had_memory && result == XML_ERROR_NONE ? job.open : NULL;
    return had_memory ? WP_OK : WP_OUT_OF_MEMORY(error);
}

static const wp_xml *find(const wp_xml *element, const char *name) {
    while (element && strcmp(element->name, name) != 0) {
        element = element->next;
    }
    return element;
}

const wp_xml *wp_xml_child(const wp_xml *parent, const char *name) {
    return parent ? find(parent->first_child, name) : NULL;
}

const wp_xml *wp_xml_next(const wp_xml *element) {
    return find(element->next, element->name);
}

const char *wp_xml_text(const wp_xml *parent, const char *name) {
    const wp_xml *child = wp_xml_child(parent, name);
    return child ? child->text : "";
}

void wp_xml_escape(wp_buffer *out, const char *text) {
    for (; *text; text++) {
        if (strchr("&<>\r", *text)) {
            wp_buffer_printf(out, "&#%d;", *text);
        } else {
            wp_buffer_add(out, text, 1);
        }
    }
}
