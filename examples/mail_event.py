#!/usr/bin/env python3
"""Mail the event on stdin, for `on_event`: mail_event.py ADDRESS [SERVER[:PORT]]

It speaks SMTP itself, because a setgid sendmail doesn't work under the agent's units. With
SMTP_USER and SMTP_PASSWORD in the environment, it logs in over STARTTLS.
"""

import json
import os
import smtplib
import ssl
import sys
from email.message import EmailMessage
from email.utils import formatdate, make_msgid


def main(address: str, server: str = "localhost") -> None:
    event = json.load(sys.stdin)
    message = EmailMessage()
    message["From"] = address
    message["To"] = address
    message["Date"] = formatdate(event["time"])
    message["Message-ID"] = make_msgid(domain=event["host"])  # Some servers refuse mail without.
    message["Subject"] = f"[runstow on {event['host']}] {event['text'][:150]}"
    message.set_content(f"{event['text']}\n\n{json.dumps(event, indent=2)}")

    host, _, port = server.partition(":")
    with smtplib.SMTP(host, int(port or 25)) as smtp:
        if "SMTP_USER" in os.environ:
            smtp.starttls(context=ssl.create_default_context())
            smtp.login(os.environ["SMTP_USER"], os.environ["SMTP_PASSWORD"])
        smtp.send_message(message)


if __name__ == "__main__":
    main(*sys.argv[1:])
