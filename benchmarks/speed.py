"""`vllm-ssd bench` or `plan` on public prompts. Further flags are passed on."""

import harness


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("--plan", action="store_true", help="predict, and do not race")
    args, flags = parser.parse_known_args()
    return harness.run("plan" if args.plan else "bench", args, *flags)


if __name__ == "__main__":
    raise SystemExit(main())
