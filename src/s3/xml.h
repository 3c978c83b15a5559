/* S3's replies as trees of elements, parsed by expat. */
#ifndef WP_S3_XML_H
#define WP_S3_XML_H

#include "base/buffer.h"

typedef struct wp_xml wp_xml;

/* `document` becomes the parent of the root, or NULL if the XML is malformed or cut short. */
wp_status wp_xml_parse(const wp_buffer *bytes, wp_arena *arena, const wp_xml **document,
                       wp_error *error);

/* The first child called `name`, or NULL. `parent` may be NULL. */
const wp_xml *wp_xml_child(const wp_xml *parent, const char *name);
/* The next sibling with the same name, or NULL. */
const wp_xml *wp_xml_next(const wp_xml *element);
/* The text of the first child called `name`. Empty if there is none, or if it has children. */
const char *wp_xml_text(const wp_xml *parent, const char *name);

void wp_xml_escape(wp_buffer *out, const char *text);

#endif
