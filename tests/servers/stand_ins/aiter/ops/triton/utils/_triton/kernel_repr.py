def make_kernel_repr(base_name, config_keys, name_key=None):
    return lambda _: base_name
