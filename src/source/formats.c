#include "source/formats.h"

#define ADDRESS(record) &(record),

const wp_file_format *const wp_formats[] = {WP_FORMATS(ADDRESS) NULL};
