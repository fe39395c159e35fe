"""The two samplers, and the guard's steering of them.

A batch is read by ``reader``, packed by ``stream`` and handed out by ``core``, inside a sampler of ``samplers`` or
``cuts``. The guard's side begins in ``data``: ``channel`` talks to the sampler, and ``position`` owns the place.
"""
