"""The device's tensors are plain ones, whose storage borrows the memory of a CPU storage."""

import torch

DEVICE = "sim"
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_set = torch.ops.aten.set_.source_Storage_storage_offset


def is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == DEVICE


def host_alias(tensor):
    """Returns a CPU tensor on the same memory."""
    assert not tensor.is_conj(), "lazy conjugates are not simulated"
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    if (storage := getattr(tensor.untyped_storage(), "on_host", None)) is None:
        return alias.new_empty(tensor.shape)  # PyTorch makes tensors without elements by itself
    return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def device_alias(on_host, into=None):
    """Returns a tensor of the device on the same memory. With `into`, that tensor becomes it."""
    tensor = torch._C._acc.create_empty_tensor((0,), on_host.dtype) if into is None else into
    memory = on_host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
    storage.on_host = memory
    _set.redispatch(CPU_KERNEL, tensor, storage, on_host.storage_offset(), on_host.shape, on_host.stride())
    return tensor


def resize_storage(storage, size):
    """FSDP frees gathered weights under their views. Here the memory stays, and holds NaN until it is written again."""
    if storage.device.type != DEVICE:
        return torch._C.StorageBase.resize_(storage, size)
    assert size <= storage.nbytes(), "growing a storage is not simulated"
    storage.on_host.fill_(255)
    return storage
