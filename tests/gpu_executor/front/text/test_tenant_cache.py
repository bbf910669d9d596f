from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_executor.front.text.tenant_cache import TenantCache

TENANTS = "abc"
CAPACITY = 30


def test_a_tenant_loses_its_least_recently_used_entry():
    cache = TenantCache(2)
    for key in "xy":
        cache.put("a", key, key, 1)
    cache.get("a", "x")
    cache.put("a", "z", "z", 1)
    assert [cache.get("a", key) for key in "xyz"] == ["x", None, "z"]
    assert cache.get("b", "x") is None


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(TENANTS), st.sampled_from("uvwxyz"), st.integers(1, 12)), max_size=40))
def test_it_keeps_its_capacity_and_never_evicts_from_a_tenant_within_an_equal_quota(puts):
    cache = TenantCache(CAPACITY)
    held = {tenant: {} for tenant in TENANTS}
    for tenant, key, size in puts:
        cache.put(tenant, key, size, size)
        held[tenant][key] = size
        for owner, entries in held.items():
            kept = {key: size for key, size in entries.items() if cache.get(owner, key) == size}
            assert kept == entries or sum(entries.values()) > CAPACITY // len(TENANTS)
            held[owner] = kept
        assert sum(size for entries in held.values() for size in entries.values()) <= CAPACITY
