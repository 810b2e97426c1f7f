"""Signature tables of the NVIDIA libraries, and the status check.

Each enum and struct is named after its C type: `CudnnDataType` is cudnnDataType_t, and
`AttributeName` is cudnnBackendAttributeName_t. They list only the members that the product uses.
"""
