/* Address vectors. FI_AV_MAP and FI_AV_TABLE are both tables. An insert opens no connection. */
#include "fer_provider.h"

#include <stdio.h>

typedef struct fer_name {
    uint64_t uid;
    fi_addr_t address;
    char bytes[];
} name_t;

static inline fer_av_t *fid_to_av(struct fid_av *fid)
{
    return ucs_container_of(fid, fer_av_t, fid);
}

static name_t *get_av_entry(const fer_av_t *av, fi_addr_t address)
{
    return address < av->count ? av->names[address] : nullptr;
}

uint64_t fer_av_get_uid(const fer_av_t *av, fi_addr_t address)
{
    return get_av_entry(av, address) ? get_av_entry(av, address)->uid : 0;
}

const void *fer_av_get_name(const fer_av_t *av, fi_addr_t address)
{
    return get_av_entry(av, address) ? get_av_entry(av, address)->bytes : nullptr;
}

fi_addr_t fer_av_find_address(const fer_av_t *av, uint64_t uid)
{
    const name_t *name = ucs_map_get(&av->by_uid, uid);
    return name ? name->address : FI_ADDR_NOTAVAIL;
}

/* Returns the worker UID in the name `bytes`, or 0 if the name is not valid. */
static uint64_t parse_name_uid(const fer_av_t *av, const void *bytes)
{
    char expanded[FER_MAX_NAME_SIZE + UCPX_BRIEF_ADDRESS_GROWTH];
    ucp_worker_address_attr_t attr = {.field_mask = UCP_WORKER_ADDRESS_ATTR_FIELD_UID};

    if (ucpx_address_expand(bytes, av->domain->name_size, (ucp_address_t *)expanded) == UCS_OK)
        ucp_worker_address_query((ucp_address_t *)expanded, &attr);
    return attr.worker_uid;
}

/* Stores `name` at the lowest free address. Returns false if memory is exhausted. */
static bool store_name(fer_av_t *av, name_t *name)
{
    while (get_av_entry(av, av->first_free))
        av->first_free++;
    if (av->first_free == av->capacity) {
        name_t **names = reallocarray(av->names, 2 * av->capacity + 1, sizeof(name_t *));
        if (!names)
            return false;
        av->names = names;
        av->capacity = 2 * av->capacity + 1;
    }
    if (!ucs_map_get(&av->by_uid, name->uid) && ucs_map_put(&av->by_uid, name->uid, name) != UCS_OK)
        return false;
    name->address = av->first_free;
    av->names[name->address] = name;
    av->count += name->address == av->count;
    return true;
}

static int insert_name(fer_av_t *av, const void *bytes, fi_addr_t *address_p)
{
    uint64_t uid = parse_name_uid(av, bytes);
    if (!uid)
        return FI_EADDRNOTAVAIL;
    name_t *name = malloc(sizeof(*name) + av->domain->name_size);
    if (!name)
        return FI_ENOMEM;

    name->uid = uid;
    memcpy(name->bytes, bytes, av->domain->name_size);
    fer_lock_domain(av->domain);
    bool is_stored = store_name(av, name);
    if (is_stored)
        *address_p = name->address;
    fer_unlock_domain(av->domain);
    if (!is_stored)
        free(name);
    return is_stored ? 0 : FI_ENOMEM;
}

static int insert_names(struct fid_av *fid, const void *names, size_t count, fi_addr_t *addresses,
                        uint64_t flags, void *context)
{
    fer_av_t *av = fid_to_av(fid);
    int inserted = 0;

    if (flags & ~(FI_MORE | FI_SYNC_ERR))
        return -FI_EBADFLAGS;
    if (!names && count > 0)
        return fer_fail(FI_EINVAL, "addr is NULL and count is %zu; pass names from fi_getname\n",
                        count);
    for (size_t i = 0; i < count; i++) {
        fi_addr_t address = FI_ADDR_NOTAVAIL;
        int error = insert_name(av, (const char *)names + i * av->domain->name_size, &address);
        inserted += !error;
        if (addresses)
            addresses[i] = address;
        if (flags & FI_SYNC_ERR)
            ((int *)context)[i] = error;
    }
    return inserted;
}

static bool remove_address(fer_av_t *av, fi_addr_t address)
{
    ucs_list_for_each(fer_ep_t, ep, &av->eps, av_link)
        fer_ep_disconnect(ep, address);
    fer_lock_domain(av->domain);
    name_t *name = get_av_entry(av, address);
    if (name) {
        if (fer_av_find_address(av, name->uid) == address)
            ucs_map_remove(&av->by_uid, name->uid);
        av->names[address] = nullptr;
        av->first_free = address < av->first_free ? address : av->first_free;
    }
    fer_unlock_domain(av->domain);
    bool found = name;
    free(name);
    return found;
}

static int remove_addresses(struct fid_av *fid, fi_addr_t *addresses, size_t count, uint64_t flags)
{
    fer_av_t *av = fid_to_av(fid);
    bool all_found = true;

    if (flags)
        return -FI_EBADFLAGS;
    pthread_mutex_lock(&av->domain->setup_lock);
    for (size_t i = 0; i < count; i++)
        all_found &= remove_address(av, addresses[i]);
    pthread_mutex_unlock(&av->domain->setup_lock);
    return all_found ? 0 : -FI_EINVAL;
}

static int lookup_address(struct fid_av *fid, fi_addr_t address, void *name, size_t *length)
{
    fer_av_t *av = fid_to_av(fid);

    fer_lock_domain(av->domain);
    const void *bytes = fer_av_get_name(av, address);
    if (bytes)
        fer_copy_out(name, length, bytes, av->domain->name_size);
    fer_unlock_domain(av->domain);
    return bytes ? 0 : -FI_EINVAL;
}

/* Prints only the UID: a name also contains the authentication token, which must not be logged. */
static const char *print_name(struct fid_av *fid, const void *name, char *buffer, size_t *length)
{
    *length = (size_t)snprintf(buffer, *length, "ferrule://%016lx",
                               parse_name_uid(fid_to_av(fid), name)) +
              1;
    return buffer;
}

static int close_av(struct fid *fid)
{
    fer_av_t *av = ucs_container_of(fid, fer_av_t, fid.fid);

    if (!ucs_list_is_empty(&av->eps))
        return fer_fail(
            FI_EBUSY,
            "an endpoint is still bound to the address vector; close the endpoint first\n");
    ucs_map_cleanup(&av->by_uid);
    for (size_t i = 0; i < av->count; i++)
        free(av->names[i]);
    free(av->names);
    av->domain->refcount--;
    free(av);
    return 0;
}

static struct fi_ops fid_ops = FER_FID_OPS(close_av, FER_UNSUPPORTED, FER_UNSUPPORTED);

static struct fi_ops_av av_ops = {.size = sizeof(av_ops),
                                  .insert = insert_names,
                                  .insertsvc = FER_UNSUPPORTED,
                                  .insertsym = FER_UNSUPPORTED,
                                  .remove = remove_addresses,
                                  .lookup = lookup_address,
                                  .straddr = print_name,
                                  .av_set = FER_UNSUPPORTED};

int fer_av_open(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **av_p,
                void *context)
{
    if (!attr || attr->type > FI_AV_TABLE)
        return -FI_EINVAL;
    if (attr->name || attr->rx_ctx_bits || (attr->flags & ~FI_SYMMETRIC))
        return fer_fail(FI_ENOSYS,
                        "name '%s', rx_ctx_bits %d or flags 0x%lx is not supported: address "
                        "vectors are private and synchronous\n",
                        attr->name ? attr->name : "", attr->rx_ctx_bits, attr->flags);

    fer_av_t *av = malloc(sizeof(*av));
    if (!av)
        return -FI_ENOMEM;
    *av = (fer_av_t){.fid = {.fid = {.fclass = FI_CLASS_AV, .context = context, .ops = &fid_ops},
                             .ops = &av_ops},
                     .domain = ucs_container_of(domain, fer_domain_t, fid)};
    ucs_list_init(&av->eps);
    av->domain->refcount++;
    if (attr->type == FI_AV_UNSPEC)
        attr->type = FI_AV_TABLE;
    *av_p = &av->fid;
    return 0;
}
