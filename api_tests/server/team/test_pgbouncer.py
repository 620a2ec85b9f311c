from concurrent.futures import ThreadPoolExecutor

import evalsvc
from api_tests.support.scenes import load_example
from api_tests.support.servers import PgBouncer
from api_tests.support.service import Service, Worker

GROUND_TRUTH, PREDICTIONS = load_example()


def test_a_replica_and_a_worker_behind_pgbouncer(postgres, tmp_path):
    with PgBouncer(postgres) as bouncer:
        url = bouncer.create_database()
        with (
            Service(tmp_path, database_url=url) as service,
            Worker(tmp_path, database_url=url, worker_timeout=2),
            evalsvc.Client(service.url, retries=0, timeout=60) as client,
            ThreadPoolExecutor(8) as pool,
        ):
            client.push("val", GROUND_TRUTH)

            def submit_and_list_run(number):
                run = client.submit("val", PREDICTIONS, queued=number % 2 == 0)
                assert run.id in [each.id for each in client.runs("val")]

            list(pool.map(submit_and_list_run, range(32)))
            assert len(list(client.runs("val"))) == 32
        assert "prepared statement" not in service.log.read_text()
