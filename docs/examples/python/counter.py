from array import array

import ferrule

with ferrule.Worker(auto_progress=True) as target, ferrule.Worker() as initiator:
    words = array("q", [40, 0, 0])
    with target.map(words) as memory, initiator.connect(target.address) as endpoint:
        remote = endpoint.remote(memory.key)
        old_value = remote.atomic("add", offset=0, value=2)
        remote.put(array("q", [5, 6]), offset=8)
        endpoint.flush()
        print(old_value, words.tolist())  # 40 [42, 5, 6]
