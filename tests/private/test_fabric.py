"""The private names of the wrapper that Fabric puts around a DataLoader."""

from lightning_fabric import Fabric
from torch.utils.data import DataLoader, DistributedSampler

from memguard.private import lightning as private


def test_the_loader_and_the_count_of_passes():
    sampler = DistributedSampler(range(4), num_replicas=1, rank=0)
    wrapper = Fabric(accelerator="cpu").setup_dataloaders(loader := DataLoader(range(4), sampler=sampler))
    assert vars(wrapper)[private.FABRIC_LOADER] is loader
    setattr(wrapper, private.FABRIC_PASSES, 3)
    list(wrapper)
    assert sampler.epoch == 3


def test_the_name_of_its_loaders_class():
    loader = Fabric(accelerator="cpu").setup_dataloaders(DataLoader(range(2)))
    assert type(loader).__name__ == private.FABRIC_LOADER_CLASS
