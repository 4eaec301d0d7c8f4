/* A library with ONNX Runtime's name and C API, which runs each model on a clpool server. MIT licence.
 *
 * `clpool onnxruntime DIR` compiles this file, which includes the others. They use only the public functions of
 * clpool.h. A function with a capital letter fills the slot of that name in the API's table, which slots.h lists.
 */
#define _GNU_SOURCE /* for dladdr */
#define WIN32_LEAN_AND_MEAN

#include "../c/clpool.h"

#include <stdarg.h>
#include <stdbool.h>

#ifndef ORT_API_VERSION /* a test has the real header take its place */
#include "abi.h"
#endif

/* In the order in which they depend on each other. */
#include "status.h"
#include "system.h"
#include "memory.h"
#include "pairs.h"
#include "options.h"
#include "shapes.h"
#include "values.h"
#include "protobuf.h"
#include "model.h"
#include "external_data.h"
#include "server.h"
#include "layout.h"
#include "session.h"
#include "metadata.h"
#include "convert.h"
#include "run.h"
#include "binding.h"

/* Slots that differ only in arguments that they ignore share a function. On 64-bit systems that is sound, since the
 * caller removes the arguments. */
_Static_assert(sizeof(void *) == 8, "the library is for 64-bit systems");

typedef void (*Slot)(void);

static void *nothing(void) { return NULL; }
static OrtStatus *newer_call(void) { return unsupported("a call that is newer than ONNX Runtime 1.28"); }

#define OWN(name)
#define ACCEPT(name)
#define EMPTY(name)
#define NOTHING(name)
#define REFUSE(name) \
    static OrtStatus *name(void) { return unsupported(#name); }
#include "slots.h"
REFUSE(CreateGPUAllocationFromD3DResource)
REFUSE(FreeGPUAllocation)
REFUSE(GetD3D12ResourceFromAllocation)
REFUSE(GetDMLDevice)
REFUSE(GetDMLCommandQueue)
#undef OWN
#undef ACCEPT
#undef EMPTY
#undef NOTHING
#undef REFUSE

#define OWN(name) (Slot)name,
#define ACCEPT(name) (Slot)nothing,
#define EMPTY(name) (Slot)create_empty,
#define NOTHING(name) (Slot)nothing,
#define REFUSE(name) (Slot)name,

static OrtStatus *GetExecutionProviderApi(const char *provider, uint32_t version, const void **out) {
    static const Slot directml[] = {
        ACCEPT(SessionOptionsAppendExecutionProvider_DML)
        ACCEPT(SessionOptionsAppendExecutionProvider_DML1)
        REFUSE(CreateGPUAllocationFromD3DResource)
        REFUSE(FreeGPUAllocation)
        REFUSE(GetD3D12ResourceFromAllocation)
        ACCEPT(SessionOptionsAppendExecutionProvider_DML2)
        REFUSE(GetDMLDevice)
        REFUSE(GetDMLCommandQueue)
    };
    (void)version;
    *out = strcmp(provider, "DML") ? NULL : directml;
    return *out ? NULL : unsupported("GetExecutionProviderApi for any provider but DML");
}

#define NEWER_8 NEWER NEWER NEWER NEWER NEWER NEWER NEWER NEWER
#define NEWER_64 NEWER_8 NEWER_8 NEWER_8 NEWER_8 NEWER_8 NEWER_8 NEWER_8 NEWER_8
#define NEWER (Slot)newer_call,

/* Each version of the API only appends to the table, so this one serves them all, with room for those to come. */
static const Slot api[] = {
#include "slots.h"
    NEWER_64 NEWER_64 NEWER_64 NEWER_64 NEWER_64 NEWER_64 NEWER_64 NEWER_64
};

static const OrtApi *get_api(uint32_t version) { return version ? (const OrtApi *)api : NULL; }

/* Some bindings refuse a library that is older than they are. This is the newest release that it was compared with. */
static const char *get_version(void) { return "1.32.0"; }

/* On Windows, programs import this by its ordinal, 1. It gets that by coming first in the alphabet. */
EXPORT const OrtApiBase *OrtGetApiBase(void) {
    static const OrtApiBase base = {get_api, get_version};
    return &base;
}

#ifndef ORT_API_VERSION
#define PROVIDER(suffix) \
    EXPORT OrtStatus *OrtSessionOptionsAppendExecutionProvider##suffix(void) { return NULL; }
PROVIDER(_CPU)
PROVIDER(_CoreML)
PROVIDER(_CUDA)
PROVIDER(_DML)
PROVIDER(Ex_DML)
PROVIDER(_Dnnl)
PROVIDER(_MIGraphX)
PROVIDER(_OpenVINO)
PROVIDER(_ROCM)
PROVIDER(_Tensorrt)
#endif
