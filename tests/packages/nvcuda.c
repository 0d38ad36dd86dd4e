/* Stands in for NVIDIA's driver as far as `hearth doctor` names the card: one with 80 GiB, all of it free. With
   DISPLAY_CARD set, it claims to be the system's first display adapter. */
#define COBJMACROS
#include <dxgi.h>
#include <stdlib.h>
#include <string.h>

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int* version) { return *version = 12090, 0; }
int cuDeviceGet(int* device, int index) { return *device = 0; }
int cuDeviceGetName(char* name, int size, int device) { return strcpy(name, "Stand-in"), 0; }
/* Attributes 75 and 76 are the compute capability. */
int cuDeviceGetAttribute(int* value, int which, int device) { return *value = which == 75 ? 8 : which == 76 ? 6 : 1, 0; }
int cuDevicePrimaryCtxRetain(void** context, int device) { return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
int cuCtxSetCurrent(void* context) { return 0; }
int cuMemGetInfo_v2(size_t* free, size_t* total) { return *free = *total = 80ull << 30, 0; }

int cuDeviceGetLuid(LUID* luid, unsigned* nodes, int device) {
    IDXGIFactory1* factory;
    IDXGIAdapter* adapter;
    DXGI_ADAPTER_DESC about = {.AdapterLuid = {-1, -1}};
    if (getenv("DISPLAY_CARD") && !CreateDXGIFactory1(&IID_IDXGIFactory1, (void**)&factory) &&
        !IDXGIFactory1_EnumAdapters(factory, 0, &adapter))
        IDXGIAdapter_GetDesc(adapter, &about);
    return *luid = about.AdapterLuid, 0;
}
