import gc

import torch


def live_tensor_bytes():
    """Without a collection first, so that tensors caught in reference cycles count too."""
    tensors = [
        each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)
    ]
    storages = [
        t.untyped_storage() for t in tensors if t.device.type != "meta" and torch._C._has_storage(t)
    ]
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())
