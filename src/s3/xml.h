/* Just enough XML for S3's replies: elements and their text, as views of the reply's bytes. */
#ifndef WP_S3_XML_H
#define WP_S3_XML_H

#include "base/buffer.h"

/* The content of an element, between its tags. */
typedef struct wp_xml {
    const char *at;
    const char *end;
} wp_xml;

/* Finds the next child called `name` and moves `rest` past it. An element that is cut short is not
 * found. A whole document counts as the parent of its root. */
bool wp_xml_next(wp_xml *rest, const char *name, wp_xml *child);

/* The first child called `name`. */
bool wp_xml_child(wp_xml parent, const char *name, wp_xml *child);

/* Replaces `out` with the decoded text of the first child called `name`. False, with `out` empty,
 * if there is no such child or it is not plain text. */
bool wp_xml_text(wp_xml parent, const char *name, wp_buffer *out);

wp_xml wp_xml_document(const wp_buffer *bytes);

void wp_xml_escape(wp_buffer *out, const char *text);

#endif
