/* bcryptprimitives.dll for Wine 8, which lacks it. Extension modules written in Rust import this one function. */
#include <windows.h>

#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE data, SIZE_T size) { return RtlGenRandom(data, (ULONG)size); }
