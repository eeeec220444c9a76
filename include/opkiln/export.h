/* Marks what the shared library exports. Everything else is hidden. */
#ifndef OPKILN_EXPORT_H
#define OPKILN_EXPORT_H

#define OPKILN_API __attribute__((visibility("default")))

#endif
