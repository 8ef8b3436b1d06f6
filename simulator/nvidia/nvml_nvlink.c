/* The calls about NVLink and its fabric. The first "switch_links" links go to a switch. Each later link N goes
 * to the GPU at the address "peer.N". "link_down_mask" has a bit for each link that is down. */

static int fabric(const Answers *answers, FabricInfo *info) {
    const char *cluster = find(answers, "cluster_uuid");
    *info = (FabricInfo){
        .state = digits(find(answers, "fabric_state"), 10, 1),
        .status = digits(find(answers, "fabric_status"), 10, 3),
        .clique = digits(find(answers, "clique_id"), 10, 10),
    };
    for (int byte = 0; cluster && byte < 16; byte++) info->cluster[byte] = digits(cluster + 2 * byte, 16, 2);
    return find(answers, "fabric_state") ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetGpuFabricInfo(Card *card, FabricInfo *info) {
    ASK(card);
    return fabric(&answers, info);
}

int nvmlDeviceGetGpuFabricInfoV(Card *card, FabricInfoV2 *info) {
    ASK(card);
    /* A driver that has no summary of the fabric's health does not know version 3. */
    const char *summary = find(&answers, "fabric_summary");
    if (info->version == 0x03000028 && summary) ((FabricInfoV3 *)info)->summary = digits(summary, 10, 1);
    else if (info->version != 0x02000024) return VERSION_MISMATCH;
    info->health = digits(find(&answers, "fabric_health"), 10, 10);
    return fabric(&answers, &info->info);
}

static int far_end(const Answers *answers, unsigned link, unsigned *type) {
    if (link < digits(find(answers, "switch_links"), 10, 2)) return *type = LINK_TO_SWITCH, SUCCESS;
    return find_nth(answers, "peer", link) ? (*type = LINK_TO_GPU, SUCCESS) : NOT_SUPPORTED;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(Card *card, unsigned link, unsigned *type) {
    ASK(card);
    return far_end(&answers, link, type);
}

int nvmlDeviceGetNvLinkState(Card *card, unsigned link, unsigned *active) {
    ASK(card);
    TRY(far_end(&answers, link, active));
    *active = !find(&answers, "links_down") && !(digits(find(&answers, "link_down_mask"), 10, 19) >> link % 64 & 1);
    return SUCCESS;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(Card *card, unsigned link, PciInfo *info) {
    unsigned type;
    ASK(card);
    TRY(far_end(&answers, link, &type));
    fill_pci(type == LINK_TO_SWITCH ? "0000:00:03.0" : find_nth(&answers, "peer", link), 0, info);
    return SUCCESS;
}
