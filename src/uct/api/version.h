/** @file
 * The version of UCX's API that these headers follow. */
#ifndef UCT_VERSION_H_
#define UCT_VERSION_H_

#define UCT_VERNO_MAJOR 1
#define UCT_VERNO_MINOR 22
#define UCT_VERNO_PATCH 0
#define UCT_VERNO_STRING "1.22.0"

#define UCT_MAJOR_BIT 24UL
#define UCT_MINOR_BIT 16UL

/** A version as one number that can be compared, also by the preprocessor. */
#define UCT_VERSION(major, minor) ((major) << UCT_MAJOR_BIT | (minor) << UCT_MINOR_BIT)
#define UCT_API UCT_VERSION(1L * UCT_VERNO_MAJOR, UCT_VERNO_MINOR)

#endif
