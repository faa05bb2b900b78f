from torch import nn

from fxlab import guard

from .helpers import in_thread


def case_a_thread_with_no_table_of_its_own_reads_the_latest():
    from torch._dynamo import graph_bytecode_inputs as table

    guard.install()
    mine, theirs = nn.ReLU(), nn.ReLU()
    table.store_user_object_weakrefs(mine)
    assert in_thread(table.get_external_object_by_index, 0) is mine  # as a backward on autograd's thread does
    in_thread(table.store_user_object_weakrefs, theirs)
    assert table.get_external_object_by_index(0) is mine
