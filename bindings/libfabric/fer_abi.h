/* The parts of libfabric's ABI that some release from 1.17 on omits from its headers or deprecates.
 * A provider that is built with one release's headers must serve applications of any other. */
#ifndef FER_ABI_H
#define FER_ABI_H

#include <rdma/fi_endpoint.h>

/* FI_PROV_SPECIFIC, which the headers omit since 1.21. */
constexpr uint32_t FER_PROV_SPECIFIC = 1U << 31;

/* FI_MR_BASIC and FI_REG_MR, which cause a compiler warning since 2.0. */
constexpr int FER_MR_BASIC = 1;
constexpr uint64_t FER_REG_MR = 1ULL << 59;

/* FI_OPT_CUDA_API_PERMITTED, since 1.18. */
constexpr int FER_OPT_CUDA_API_PERMITTED = FI_OPT_FI_HMEM_P2P + 2;

/* struct fi_cq_err_entry, if the application requested API 1.20 or later. */
typedef struct {
    char prefix[offsetof(struct fi_cq_err_entry, err_data_size)];
    size_t err_data_size;
    fi_addr_t src_addr;
} fer_cq_err_entry_1_20_t;

/* struct fi_domain_attr, if the application requested API 2.0 or later. */
typedef struct {
    char prefix[offsetof(struct fi_domain_attr, tclass)];
    uint32_t tclass;
    size_t max_ep_auth_key;
    uint32_t max_group_id;
} fer_domain_attr_2_0_t;

#if FI_MAJOR_VERSION > 1 || FI_MINOR_VERSION >= 20
static_assert(FER_OPT_CUDA_API_PERMITTED == FI_OPT_CUDA_API_PERMITTED);
static_assert(offsetof(fer_cq_err_entry_1_20_t, src_addr) ==
              offsetof(struct fi_cq_err_entry, src_addr));
#endif
#if FI_MAJOR_VERSION > 1
static_assert(offsetof(fer_domain_attr_2_0_t, max_group_id) ==
              offsetof(struct fi_domain_attr, max_group_id));
#endif

#endif
