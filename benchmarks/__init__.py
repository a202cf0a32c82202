from treeserve.environment import keep_local

keep_local()
