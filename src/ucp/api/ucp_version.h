/** @file
 * The version of UCX's API that these headers follow. */
#ifndef UCP_VERSION_H_
#define UCP_VERSION_H_

#define UCP_API_MAJOR 1
#define UCP_API_MINOR 22

#define UCP_VERSION_MAJOR_SHIFT 24
#define UCP_VERSION_MINOR_SHIFT 16

/** A version as one number that can be compared, also by the preprocessor. */
#define UCP_VERSION(major, minor) \
    ((major) << UCP_VERSION_MAJOR_SHIFT | (minor) << UCP_VERSION_MINOR_SHIFT)
#define UCP_API_VERSION UCP_VERSION(UCP_API_MAJOR, UCP_API_MINOR)

#endif
