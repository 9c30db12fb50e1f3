import asyncio

import ferrule

UPPERCASE_ID = 1


async def reply_in_uppercase(message: ferrule.Message) -> None:
    text = await message.iread()
    await message.reply.isend(text.upper())


async def main() -> None:
    async with ferrule.Worker() as server, ferrule.Worker() as client:
        server.set_handler(UPPERCASE_ID, reply_in_uppercase)
        endpoint, reply = client.connect(server.address), bytearray(5)
        async with asyncio.timeout(60):
            await endpoint.isend_am(UPPERCASE_ID, b"hello", reply=True)
            await endpoint.irecv(reply)
        print(reply.decode())  # HELLO


asyncio.run(main())
